package repair_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Cleanup spares the living:", func() {
	// leakLease leaves the first addresses of a network leased to a container that is gone.
	leakLease := func(s *site, network lab.Network) {
		GinkgoHelper()
		network = network.Without("portmap")
		network.Plugins[0] = network.Plugins[0].With(`{"ipMasq": false}`)
		gone := Must(s.RunContainer("gone", network))
		Expect(s.Plugin(gone.Call("DEL", network)).Err()).To(Succeed())
		Expect(gone.Kill()).To(Succeed())
	}

	on("a lease that leaked in the usual store says nothing of a network that keeps its own elsewhere", func(s *site) {
		leakLease(s, s.stock)
		keepLeasesIn("/var/lib/cni/elsewhere", s.stock)
		older, newer := s.startStock("older", 443), s.start("newer", 80)
		Expect(s.ReadFile(leaseDir + "/" + older.V4())).To(HavePrefix("gone"))
		for _, command := range []string{"gc", "sync"} {
			s.run(command)
			s.expectWorking(older, newer)
		}
	}, allNftables, likeNomad, ptpOnIptables.withoutCensus())

	on("nor does that of an unused network on the same subnet", func(s *site) {
		unused, _ := s.networks("default", "cni0", SubnetV4, SubnetV6)
		s.writeConflist(unused)
		s.writeConflist(s.stock)
		leakLease(s, unused)
		web := s.startStock("web", 443)
		Expect(s.ReadFile("/var/lib/cni/networks/default/" + web.V4())).To(HavePrefix("gone"))
		for _, command := range []string{"gc", "sync"} {
			s.run(command)
			s.expectWorking(web)
		}
	}, allNftables, ptpOnNftables, allNftables.withoutCensus())

	startTwin := func(s *site, first job) job {
		GinkgoHelper()
		s.wipeLeases()
		twin := s.start("twin", 80)
		Expect(twin.V4()).To(Equal(first.V4()))
		return twin
	}
	outlivesDeletedTwin := func(s *site, first job) {
		twin := startTwin(s, first)
		s.run("gc")
		if !s.noCensus {
			Expect(Complaints(s.Node)).To(ContainElement(And(HaveField("Level", "fault"), HaveField("Message", ContainSubstring(first.V4())))))
		}
		Expect(twin.Del(s.network)).To(Succeed())
		s.forgetNeighbours()
		s.expectWorking(first)
		s.expectFreePort(twin.port)
	}
	on("a container works again once a twin, which wiped leases gave its address, is deleted",
		func(s *site) { outlivesDeletedTwin(s, s.start("first", 443)) },
		allNftables, likeNAS, bridgeOnIptables, likeNomad.withoutCensus())
	on("so does one that is older than the plugin",
		func(s *site) { outlivesDeletedTwin(s, s.startStock("first", 443)) },
		allNftables, likeNomad)
	on("so does it once the twin has died with no DEL and been swept", func(s *site) {
		first := s.start("first", 443)
		twin := startTwin(s, first)
		Expect(twin.Kill()).To(Succeed())
		s.run("gc")
		s.forgetNeighbours()
		s.expectWorking(first)
		s.expectFreePort(twin.port)
	}, allNftables, likeNomad)

	on("a second runtime's container, with the same network name and another store, may miss probes", func(s *site) {
		_, second := s.networks("pods", "cni1", "10.245.1.0/24", "fd00:245:1::/64")
		keepLeasesIn("/var/lib/cni/second", second)
		theirs := s.startStockOn(second, "theirs", 443)
		// With no census the probes are all that there is, so only the first of each family is lost.
		lost := "drop"
		if s.noCensus {
			lost = "numgen inc mod 1000000 0 drop"
		}
		nft := func(script string) {
			GinkgoHelper()
			Expect(s.Exec(lab.Command{Args: []string{"nsenter", "--net=" + theirs.NetNS, "nft", "-f", "-"}, Stdin: script}).Err()).To(Succeed())
		}
		nft(fmt.Sprintf(`
			table arp deaf { chain in { type filter hook input priority 0; arp operation request %[1]s; }; }
			table ip6 deaf { chain in { type filter hook input priority 0; icmpv6 type nd-neighbor-solicit %[1]s; }; }`, lost))
		ours := s.start("ours", 80)
		nft("flush ruleset")
		s.forgetNeighbours()
		s.expectWorking(theirs, ours)
	}, allNftables, likeNomad, ptpOnIptables, bridgeOnIptables.withoutCensus(), ptpOnNftables.withoutCensus())

	on("nothing judges adopted containers from another network namespace", func(s *site) {
		s.writeConflist(s.stock)
		web := s.startStock("web", 443)
		s.run("install", "--conflist", "/etc/cni/net.d/10-pods.conflist", "--bin-dir", filepath.Join(s.Dir, "installed"))
		web.ours = true
		s.expectWorking(web)

		for _, command := range []lab.Command{
			{Args: []string{s.Binary, "sync"}}, {Args: []string{s.Binary, "gc"}},
			s.Command(lab.GC(s.network, web.Container)), s.Command(lab.Call{Verb: "GC", Input: s.network.Input("ip-masq")}),
		} {
			command.Args = slices.Concat([]string{"unshare", "--net"}, command.Args)
			result := s.Exec(command)
			Expect(s.Records()).To(HaveLen(1), "after %v", command)
			Expect(result.Err()).To(MatchError(ContainSubstring("namespace")), "%v", command)
		}
		s.run("sync")
		s.expectWorking(web)
	}, allNftables, ptpOnIptables.withoutCensus())

	on("a veth that shows no address keeps a claim, with a reason, for as long as it is there", func(s *site) {
		s.writeConflist(s.network)
		vm := s.startStock("guest", 443)
		show := Must(vm.HideAddresses())
		web := s.start("web", 80)
		s.run("gc")
		s.expectKeptInDoubt(vm)
		Expect(show()).To(Succeed())
		s.forgetNeighbours()
		s.expectWorking(vm, web)

		Expect(vm.Kill()).To(Succeed())
		s.run("gc")
		s.expectFreePort(443)
	}, allNftables, ptpOnIptables)

	on("but not a claim that is on another bridge or route", func(s *site) {
		other, _ := s.networks("other", "cni1", "10.245.1.0/24", "fd00:245:1::/64")
		Must(Must(s.RunContainer("guest", other.Without("ip-masq"))).HideAddresses())
		Expect(s.startStock("dead", 443).Kill()).To(Succeed())
		s.expectWorking(s.start("successor", 443))
	}, allNftables, ptpOnNftables)

	on("a recorded container may hide its address, even with no lease", func(s *site) {
		s.writeConflist(s.network)
		vm := s.start("guest", 443)
		show := Must(vm.HideAddresses())
		RemoveLeases(s.Node, vm.Container)
		Expect(s.startStock("dead", 80).Kill()).To(Succeed())
		// Its veth is accounted for, so it hides nobody else.
		web := s.start("web", 80)
		s.run("gc")
		s.run("sync")
		Expect(show()).To(Succeed())
		s.forgetNeighbours()
		s.expectWorking(vm, web)
	}, likeNomad, ptpOnNftables)

	on("a container that returns between the judgement and the removal gets its rules back", func(s *site) {
		s.writeConflist(s.stock)
		old := s.startStock("web", 443)
		Expect(old.Kill()).To(Succeed())
		RemoveLeases(s.Node, old.Container)

		restores := slices.DeleteFunc(FirewallCommands(), func(name string) bool { return !strings.HasSuffix(name, "-restore") })
		NewInterposer(s.Node)(`input=$(cat)
			case $input in *`+PortmapChain("pods", "web")+`*|*`+BridgeChain("pods", "web")+`*)
				touch /run/removing
				timeout 30 sh -c 'until [ -e /run/returned ]; do sleep 0.05; done'
			esac
			printf '%s\n' "$input" | $real "$@"; exit`, restores...)
		gc := Must(s.Start(lab.Command{Args: []string{s.Binary, "gc"}}))
		Eventually(s.Glob).WithArguments("/run/removing").Should(HaveLen(1))
		// The real plugins find its rules in place, and add none.
		web := s.startStock("web", 443, old.V4(), old.V6())
		Expect(gc.Exited()).To(BeFalse())
		Expect(s.WriteFile("/run/returned", "")).To(Succeed())
		Expect(gc.Wait().Err()).To(Succeed())
		s.expectWorking(web)
	}, NeedsRealIptables, bridgeOnIptables, ptpOnIptables)

	on("two live containers on one host port both stay, and doctor names the port", func(s *site) {
		first, second := s.start("first", 4443), s.start("second", 4443)
		s.run("gc")
		Expect(Complaints(s.Node)).To(ContainElement(And(HaveField("Level", "fault"), HaveField("Message", ContainSubstring("4443")))))
		s.expectWorking(first)
		Expect(first.Del(s.network)).To(Succeed())
		s.expectWorking(second)
		Expect(Complaints(s.Node)).NotTo(ContainElement(HaveField("Message", ContainSubstring("4443"))))
	}, allNftables, likeNAS.withoutCensus())
})
