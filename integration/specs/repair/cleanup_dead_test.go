package repair_test

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/coreos/go-iptables/iptables"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Cleanup of the dead:", func() {
	// The first and the last change addresses, and the middle one keeps its own.
	returnInReverse := func(s *site, first func(string, int, ...string) job) {
		jobs := []job{first("alpha", 8001), first("beta", 8002), first("gamma", 8003)}
		restore := Must(s.SaveAllRules())
		Expect(s.Reboot()).To(Succeed())
		s.wipeLeases()
		Expect(restore()).To(Succeed())

		gamma := s.start("gamma", 8003)
		Expect(gamma.V4()).To(Equal(jobs[0].V4()))
		s.expectWorking(gamma)
		s.expectFreePort(8001)
		s.expectWorking(gamma, s.start("beta", 8002), s.start("alpha", 8001))
		Expect(Complaints(s.Node)).NotTo(ContainElement(HaveField("Level", "fault")))
	}
	on("IDs that return in another order, after a reboot with saved rules, each get their own port",
		func(s *site) { returnInReverse(s, s.start) },
		allNftables, likeNomad, likeNAS, bridgeOnIptables, ptpOnIptables, likeNAS.withoutCensus(), ptpOnNftables.withoutCensus())
	on("so do they when the saved rules are older than the plugin",
		func(s *site) { returnInReverse(s, s.startStock) },
		likeNomad, ptpOnNftables, allNftables.withoutCensus(), ptpOnIptables.withoutCensus())

	on("an ID that returns with a new address and no reboot gets its port, and a UDP client follows it", func(s *site) {
		old := s.start("web", 443)
		client := lab.Flow{Protocol: lab.UDP, To: lab.NodeV4 + ":443", From: ElsewhereV4 + ":40000"}
		Expect(s.Outside.Probe(client)).To(HaveField("By", "web"))
		Expect(old.Kill()).To(Succeed())
		RemoveLeases(s.Node, old.Container)

		web := s.start("web", 443)
		Expect(web.V4()).NotTo(Equal(old.V4()))
		s.expectWorking(web)
		Expect(s.Outside.Probe(client)).To(HaveField("By", "web"))
	}, bridgeOnIptables, ptpOnNftables, likeNomad.withoutCensus())

	on("an ID that returns with its old address and another port gives up the old port", func(s *site) {
		old := s.start("web", 443)
		Expect(old.Kill()).To(Succeed())
		s.wipeLeases()
		web := s.start("web", 8443, old.V4(), old.V6())
		s.expectWorking(web)
		s.expectFreePort(443)
		s.expectWorking(web, s.start("successor", 443))
	}, allNftables, ptpOnIptables, likeNomad, likeNAS)

	on("so does one that returns with no port", func(s *site) {
		old := s.start("web", 443)
		Expect(old.Kill()).To(Succeed())
		s.wipeLeases()
		web := Must(s.NewContainer("web")).Pin(old.V4(), old.V6())
		Expect(web.Add(s.network)).To(Succeed())
		s.expectWorking(s.start("successor", 443))
		ExpectExempting(web)
	}, bridgeOnIptables, likeNomad)

	on("and one that returns with another port after our DEL, which portmap's never followed", func(s *site) {
		old := s.start("web", 443)
		Expect(old.Kill()).To(Succeed())
		Expect(s.Plugin(old.Call("DEL", s.network)).Err()).To(Succeed())
		s.wipeLeases()
		s.expectWorking(s.start("web", 80, old.V4(), old.V6()))
		s.expectFreePort(443)
	}, allNftables, ptpOnIptables)

	on("also when a sweep takes its dead record between bridge's ADD and ours", func(s *site) {
		old := s.start("web", 443)
		Expect(old.Kill()).To(Succeed())
		s.wipeLeases()
		web := Must(s.NewContainer("web")).Pin(old.V4(), old.V6())
		Expect(web.Add(s.stock.Without("portmap"))).To(Succeed())
		s.run("gc")
		Expect(s.Plugin(web.Call("ADD", s.network)).Err()).To(Succeed())
		s.expectFreePort(443)
	}, allNftables, ptpOnIptables)

	on("gc frees the port of a container that left its lease, where the plugin never ran", func(s *site) {
		dead := s.startStock("dead", 443)
		Expect(dead.Kill()).To(Succeed())
		successor := s.startStock("successor", 443)
		Expect(Complaints(s.Node)).To(ContainElement(HaveField("Message", Or(ContainSubstring("dead"), ContainSubstring(dead.V4())))))

		Expect(s.run("gc")).To(ContainSubstring(dead.V4()))
		s.expectWorking(successor)
		s.expectNoRuleFor(dead)
		Expect(s.ReadFile(leaseDir + "/" + dead.V4())).To(HavePrefix("dead"))
	}, allNftables, bridgeOnIptables, ptpOnIptables, ptpOnNftables)

	on("so does the successor's own ADD", func(s *site) {
		dead := s.startStock("dead", 443)
		Expect(dead.Kill()).To(Succeed())
		s.expectWorking(s.start("successor", 443))
		s.expectNoRuleFor(dead)
	}, allNftables, likeNomad, ptpOnIptables)

	on("with no census, its record is proof enough", func(s *site) {
		dead := s.start("dead", 443)
		Expect(dead.Kill()).To(Succeed())
		s.expectWorking(s.start("successor", 443))
		s.expectNoRuleFor(dead)
	}, likeNAS.withoutCensus(), ptpOnNftables.withoutCensus())

	on("with no census and no record, it is reported until the operator names it", func(s *site) {
		s.writeConflist(s.network)
		dead := s.startStock("ghost", 443)
		Expect(dead.Kill()).To(Succeed())
		successor := s.start("successor", 443)
		s.expectKeptInDoubt(dead)
		s.run("gc", "--container", "ghost")
		s.expectWorking(successor)
		s.expectNoRuleFor(dead)
	}, allNftables.withoutCensus(), ptpOnIptables.withoutCensus())

	sweptAfter := func(mishap func(*site, job)) func(*site) {
		return func(s *site) {
			s.writeConflist(s.network)
			bystander, dead := s.start("bystander", 80), s.start("ghost", 443)
			Expect(dead.Kill()).To(Succeed())
			mishap(s, dead)
			Expect(s.run("gc")).To(Or(ContainSubstring(dead.ID), ContainSubstring(dead.V4())))
			s.expectFreePort(443)
			s.expectNoRuleFor(dead)
			s.expectWorking(bystander)
		}
	}
	on("gc removes the rules of a container that had our DEL and not portmap's", sweptAfter(func(s *site, dead job) {
		Expect(s.Plugin(dead.Call("DEL", s.network)).Err()).To(Succeed())
	}), allNftables, ptpOnIptables)
	on("gc removes them when dataDir was deleted", sweptAfter(func(s *site, _ job) {
		Expect(s.Sh("rm -r " + lab.DataDir)).To(Succeed())
	}), likeNAS, ptpOnNftables)
	on("gc removes them when the lease is dated in the future", sweptAfter(func(s *site, _ job) {
		Expect(s.Sh("touch -d tomorrow " + leaseDir + "/*")).To(Succeed())
	}), likeNomad, allNftables.withoutCensus())

	empty := []string{BridgeChain("pods", "gone"), PortmapChain("pods", "gone")}
	on("gc and sync remove an empty chain that nothing jumps to, if its name is bridge's or portmap's", func(s *site) {
		web := s.start("web", 443)
		kept := []string{"CNI-ADMIN", "CNI-cafe"}
		inEachNATTable(s.Node, func(nat *iptables.IPTables) {
			for _, chain := range kept {
				Expect(nat.NewChain("nat", chain)).To(Succeed())
			}
		})
		for _, command := range []string{"gc", "sync"} {
			inEachNATTable(s.Node, func(nat *iptables.IPTables) {
				for _, chain := range empty {
					Expect(nat.NewChain("nat", chain)).To(Succeed())
				}
			})
			s.run("gc", "--dry-run")
			inEachNATTable(s.Node, func(nat *iptables.IPTables) { Expect(nat.ListChains("nat")).To(ContainElements(empty)) })
			s.run(command)
			inEachNATTable(s.Node, func(nat *iptables.IPTables) {
				Expect(nat.ListChains("nat")).To(And(ContainElements(kept), Not(ContainElement(BeElementOf(empty)))), "after %s", command)
			})
		}
		s.expectWorking(web)
	}, NeedsRealIptables, likeNomad, bridgeOnIptables)

	on("gc keeps an empty chain that an ADD fills just after it was read", func(s *site) {
		Expect(s.Sh("iptables -t nat -N " + empty[0])).To(Succeed())
		fill := fmt.Sprintf("%s -t nat -A %s -d %s -j ACCEPT", filepath.Join(s.Dir, "alternatives/iptables"), empty[0], SubnetV4)
		undo := NewInterposer(s.Node)(`$real "$@" || exit; if mkdir /run/filled 2>/dev/null; then `+fill+`; fi; exit`, "iptables-save", "iptables-legacy-save")
		s.run("gc")
		undo()
		Expect(s.Run("iptables", "-t", "nat", "-S", empty[0])).To(ContainSubstring("ACCEPT"))
	}, NeedsRealIptables, bridgeOnIptables)

	on("where no iptables program is found, gc keeps the record with the rules, and says so", func(s *site) {
		dead := s.start("ghost", 443)
		Expect(dead.Kill()).To(Succeed())
		undo := HideSbin(s.Node)
		// The second time, nothing remembers that the node ever had iptables.
		for range 2 {
			result := s.Tool("gc")
			Expect(s.Records()).To(HaveLen(1))
			Expect(result.Stdout + result.Stderr).To(And(ContainSubstring("ghost"), ContainSubstring("iptables")))
			Expect(s.Sh("rm -f " + lab.DataDir + "/state.json")).To(Succeed())
		}
		undo()

		s.run("gc")
		s.expectFreePort(443)
		s.expectNoRuleFor(dead)
		Expect(s.Leftovers()).To(BeEmpty())
	}, NeedsRealIptables, likeNAS, likeNomad, ptpOnIptables.withoutCensus())

	// interfaces is how many of the result's, of which ptp's first is the host's, are left.
	sweptWithResultOf := func(interfaces int) func(*site) {
		return func(s *site) {
			network := s.network.Without("portmap")
			network.Plugins[0]["ipMasq"] = false
			s.writeConflist(network)
			start := func(id string) *lab.Container {
				c := StartWithout(s.Node, id, network)
				c.Result.Interfaces = slices.Clip(c.Result.Interfaces[:interfaces])
				for _, ip := range c.Result.IPs {
					ip.Interface = nil
				}
				Expect(s.Plugin(c.Call("ADD", network)).Err()).To(Succeed())
				return c
			}
			live, dead := start("live"), start("dead")
			Expect(dead.Kill()).To(Succeed())
			Expect(s.run("list")).To(And(MatchRegexp(`(?m)^live .* live$`), MatchRegexp(`(?m)^dead .* dead$`)))

			s.run("gc")
			Expect(s.Records()).To(HaveLen(1))
			ExpectExempting(live)
			RemoveLeases(s.Node, dead)
			heir := Must(s.NewContainer("heir")).Pin(dead.V4(), dead.V6())
			Expect(heir.Add(network.Without("ip-masq"))).To(Succeed())
			ExpectUntranslated(heir)
		}
	}
	on("a container whose result names only a host interface is swept once it is dead", sweptWithResultOf(1),
		ptpOnIptables, ptpOnNftables, ptpOnNftables.withoutCensus())
	on("so is one whose result names no interface", sweptWithResultOf(0), allNftables, ptpOnNftables)
})

// inEachNATTable runs f in the node for each family, with the node's iptables.
func inEachNATTable(node *lab.Node, f func(*iptables.IPTables)) {
	GinkgoHelper()
	for family, command := range map[iptables.Protocol]string{iptables.ProtocolIPv4: "iptables", iptables.ProtocolIPv6: "ip6tables"} {
		Expect(node.Do(func() error {
			return InterceptGomegaFailure(func() {
				f(Must(iptables.New(iptables.IPFamily(family), iptables.Path(filepath.Join(node.Dir, "alternatives", command)))))
			})
		})).To(Succeed(), command)
	}
}
