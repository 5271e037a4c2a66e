package repair_test

import (
	"fmt"
	"path/filepath"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("after a firewall reload, the wrapper", func() {
	// asNomad gives the site Nomad's conflist: bridge mode's if the setup is
	// wrapped, else the one with our entry, whose plugins are wrapped all the same.
	asNomad := func(s *site, subnets ...string) {
		s.network, _ = s.networks("pods", "cni0", subnets...)
		s.network.Version = "0.4.0"
		bridge, rest := s.network.Plugins[0], s.network.Plugins[1:]
		s.network.Plugins = append([]lab.Config{bridge, {"type": "firewall", "backend": "iptables"}}, rest...)
		if !s.wrapped {
			bridge["ipMasq"] = false
			WrapPlugins(s.Node)
		}
	}
	reload := func(s *site) {
		GinkgoHelper()
		Expect(s.Flush(s.backend)).To(Succeed())
		Expect(s.Flush(lab.Nftables)).To(Succeed())
	}
	// Only the firewall plugin's rules let a container through a DROP policy.
	expectLetOut := func(s *site, jobs ...job) {
		GinkgoHelper()
		InBothFamilies(s.Node, "$iptables -P FORWARD DROP", nil)
		for _, j := range jobs {
			ExpectExempting(j.Container)
		}
		InBothFamilies(s.Node, "$iptables -P FORWARD ACCEPT", nil)
	}

	// portmap's own CHECK fails for a container with both families.
	on("brings back the rules on CHECK, which passes", func(s *site) {
		asNomad(s, SubnetV4)
		jobs := []job{s.start("web", 443), s.start("shop", 80)}
		reload(s)
		expectAnswerer(s.Node, s.Name, 443, lab.NodeV4)
		for _, j := range jobs {
			Expect(j.Check(s.network)).To(Succeed())
			expectAnswerer(s.Node, j.ID, j.port, lab.NodeV4)
		}
		expectLetOut(s, jobs...)
	}, likeNomad, likeNAS, allNftables)

	on("brings them back on the next ADD", func(s *site) {
		asNomad(s, SubnetV4, SubnetV6)
		web := s.start("web", 443)
		reload(s)
		next := s.start("next", 80)
		s.expectWorking(web, next)
		expectLetOut(s, web, next)
	}, likeNomad, allNftables)

	on("brings them back on the next ADD, although ours are whole", func(s *site) {
		asNomad(s, SubnetV4, SubnetV6)
		oldest, web := s.start("oldest", 80), s.start("web", 443)
		for i, flush := range []string{"-F", "-t nat -F CNI-HOSTPORT-DNAT", "-t nat -F PREROUTING", "-F CNI-FORWARD"} {
			// This one finds that all is there.
			Must(s.RunContainer(fmt.Sprint("before", i), s.network))
			if i == 1 {
				Expect(oldest.Del(s.network)).To(Succeed())
			}
			InBothFamilies(s.Node, "$iptables "+flush, nil)
			Must(s.RunContainer(fmt.Sprint("after", i), s.network))
			s.expectWorking(web)
			expectLetOut(s, web)
		}
	}, likeNomad)

	// A container with no port gives its ADD no other reason to look.
	on("brings them back on the next ADD, although a DEL has put back ours", func(s *site) {
		asNomad(s, SubnetV4, SubnetV6)
		web, leaving := s.start("web", 443), Must(s.RunContainer("leaving", s.network))
		restore := Must(s.SaveRules(lab.Nftables))
		Must(s.RunContainer("later", s.network))
		Expect(restore()).To(Succeed())
		Expect(s.Sh("nft delete table ip cni_hostport")).To(Succeed())
		Expect(s.Plugin(leaving.Call("DEL", s.network)).Err()).To(Succeed())
		s.run("gc")
		Must(s.RunContainer("portless", s.network))
		s.expectWorking(web)
	}, allNftables)

	on("tries again on the next ADD if portmap failed", func(s *site) {
		interpose := NewInterposer(s.Node)
		asNomad(s, SubnetV4, SubnetV6)
		web := s.start("web", 443)
		reload(s)
		undo := interpose("exit 1", "nft")
		Must(s.RunContainer("first", s.network))
		undo()
		Must(s.RunContainer("second", s.network))
		s.expectWorking(web)
	}, allNftables)

	// chain calls some of the network's plugins, for a container that has had bridge's ADD.
	chain := func(s *site, c *lab.Container, plugins ...string) {
		GinkgoHelper()
		for _, plugin := range plugins {
			call := c.Call("ADD", s.network)
			call.Input = s.network.Input(plugin).With(lab.Config{"prevResult": call.Input["prevResult"], "runtimeConfig": c.Capabilities}.JSON())
			command := s.Command(call)
			if plugin != "ip-masq" {
				command.Args[0] = filepath.Join(s.CNIPath[0], plugin)
			}
			Expect(s.Exec(command).Err()).To(Succeed())
		}
	}
	// comeBack kills a job, and takes its ID through bridge's ADD again.
	comeBack := func(s *site, old job, port int, address string) *lab.Container {
		GinkgoHelper()
		Expect(old.Kill()).To(Succeed())
		s.wipeLeases()
		c := Must(s.NewContainer(old.ID)).Publish(lab.TCP, port).Pin(address)
		Expect(c.Add(s.network.Without("ip-masq").Without("portmap"))).To(Succeed())
		Expect(c.Listen(lab.Port)).To(Succeed())
		s.forgetNeighbours()
		return c
	}

	on("brings back the port of an ID that returned while its dead record was swept", func(s *site) {
		asNomad(s, SubnetV4)
		web := comeBack(s, s.start("web", 443), 443, "10.244.1.9")
		chain(s, web, "portmap")
		Expect(s.run("gc")).To(ContainSubstring("record"))
		chain(s, web, "ip-masq")
		reload(s)
		s.run("sync")
		Expect(s.Outside.Probe(lab.Flow{To: lab.NodeV4 + ":443"})).To(HaveField("By", "web"))
	}, allNftables)

	on("does not bring back the port that an ID had before it returned to its address", func(s *site) {
		asNomad(s, SubnetV4)
		old := s.start("web", 443)
		chain(s, comeBack(s, old, 80, old.V4()), "ip-masq", "portmap")
		expectAnswerer(s.Node, s.Name, 443, lab.NodeV4)
	}, allNftables)

	on("drops that port by itself, since our ADD may be killed before it sweeps", func(s *site) {
		asNomad(s, SubnetV4)
		old := s.start("web", 443)
		chain(s, comeBack(s, old, 80, old.V4()), "portmap")
		expectAnswerer(s.Node, s.Name, 443, lab.NodeV4)
	}, allNftables)

	on("takes a port away again that restored rules have given back to a running ID", func(s *site) {
		asNomad(s, SubnetV4)
		web, shop := s.start("web", 443), s.start("shop", 8443)
		restore := Must(s.SaveRules(map[string]lab.Backend{"iptables": lab.NFT, "nftables": lab.Nftables}[s.rulesIn]))
		Expect(web.Del(s.network)).To(Succeed())
		Expect(shop.Del(s.network)).To(Succeed())
		Expect(Must(s.NewContainer("web")).Pin(web.V4()).Add(s.network)).To(Succeed())
		s.start("shop", 80, shop.V4())
		Expect(restore()).To(Succeed())

		Must(s.RunContainer("next", s.network))
		expectAnswerer(s.Node, s.Name, 443, lab.NodeV4)
		expectAnswerer(s.Node, s.Name, 8443, lab.NodeV4)
		expectAnswerer(s.Node, "shop", 80, lab.NodeV4)
	}, likeNomad, allNftables)

	on("brings them back on sync, once, and DEL still removes them", func(s *site) {
		asNomad(s, SubnetV4, SubnetV6)
		web := s.start("web", 443)
		reload(s)
		s.run("sync")
		s.expectWorking(web)
		expectLetOut(s, web)

		repaired := Must(s.Rules())
		s.run("sync")
		Expect(s.Rules()).To(Equal(repaired))
		Expect(web.Del(s.network)).To(Succeed())
		s.expectFreePort(443)
		s.expectNoRuleFor(web)
		Expect(s.Leftovers()).To(BeEmpty())
	}, likeNomad, likeNAS.withoutCensus(), allNftables)

	on("brings back a host port that was lost alone", func(s *site) {
		asNomad(s, SubnetV4, SubnetV6)
		web := s.start("web", 443)
		Expect(s.Sh("ip6tables -t nat -F CNI-HOSTPORT-DNAT")).To(Succeed())
		s.run("sync")
		s.expectWorking(web)
	}, likeNomad)

	on("brings back nothing for a container that is deleted, being deleted, dead or of an earlier boot", func(s *site) {
		asNomad(s, SubnetV4)
		earlier := s.start("earlier", 8001)
		Expect(s.Reboot()).To(Succeed())
		web, deleted, stopping, dead := s.start("web", 443), s.start("deleted", 8002), s.start("stopping", 8003), s.start("dead", 8004)
		Expect(deleted.Del(s.network)).To(Succeed())
		Expect(dead.Kill()).To(Succeed())
		del := stopping.Call("DEL", s.network)
		del.Input = s.network.Input("portmap").With(lab.Config{"prevResult": del.Input["prevResult"], "runtimeConfig": stopping.Capabilities}.JSON())
		command := s.Command(del)
		command.Args[0] = filepath.Join(s.CNIPath[0], "portmap")
		Expect(s.Exec(command).Err()).To(Succeed())

		reload(s)
		Expect(dead.Check(s.network)).NotTo(Succeed())
		s.run("sync")
		expectAnswerer(s.Node, "web", web.port, lab.NodeV4)
		for _, j := range []job{earlier, deleted, stopping, dead} {
			expectAnswerer(s.Node, s.Name, j.port, lab.NodeV4)
		}
	}, likeNomad, allNftables)
})
