package diagnosis_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("doctor", Label(lab.Nftables.Name), func() {
	network := clinicNetwork(lab.Nftables, `{}`)
	stock := network.Without("ip-masq")
	const writeExemptions = "mkdir " + lab.PolicyDir + "; echo '" + Exempting + "' >" + lab.PolicyDir + "/exempt.json"

	It("says that an unused node is so, and leaves it as it was", func() {
		node := NewNode(lab.Nftables)
		Expect(node.HideInstallations()).To(Succeed())
		before := Must(node.Rules())
		Expect(Complaints(node)).To(ConsistOf(BeFinding("warning", "install", "is not in use")))
		Expect(node.Rules()).To(Equal(before))
		Expect(node.Glob("/var/lib/cni/*")).To(BeEmpty())
	})

	It("asks for the conflist where it finds none", func() {
		c := newClinic(lab.Nftables, stock, "rm '"+clinicConflist+"'")
		Expect(c.try(c.find("warning", "install", "is not in use"), "").Stderr).To(ContainSubstring("--conflist"))
	})

	It("joins a network that has no entry", func() {
		c := newClinic(lab.Nftables, stock, writeExemptions)
		c.cure("warning", "install", "has no ip-masq entry")
		ExpectExempting(c.web)
	})

	It("finds a conflist that has lost our entry, and then the containers that started so", func() {
		c := newClinic(lab.Nftables, network, writeExemptions)
		c.write(clinicConflist, stock.JSON())
		Expect(Complaints(c.Node)).To(ConsistOf(BeFinding("warning", "install", "has lost its ip-masq entry")))
		bare := Must(c.RunContainer("bare", stock))
		ExpectUntranslated(bare)
		c.cure("fault", "containers", "no rules for "+bare.V4())
		ExpectExempting(bare)
	})

	It("finds them too if the conflist is in no usual folder", func() {
		c := newClinic(lab.Nftables, network, writeExemptions, "rm '"+clinicConflist+"'")
		bare := Must(c.RunContainer("bare", stock))
		c.write("/run/pods.conflist", stock.JSON())
		found := c.find("fault", "containers", "in none of the usual folders")
		c.paste(Diagnosis{Remedy: strings.NewReplacer("# ", "", "FILE", "/run/pods.conflist").Replace(found.Remedy)}, "")
		c.expectContent()
		ExpectExempting(bare)
	})

	DescribeTable("says that podman uses netavark", func(path, content string) {
		c := newClinic(lab.Nftables, network)
		Expect(c.EmptyFolders("/etc/containers", "/var/lib/containers")).To(Succeed())
		c.write(path, content)
		c.expectContent()
		Must(c.RunContainer("pod", lab.NewNetwork("netavark", lab.Bridge("podman0", "10.88.0.0/16"))))
		Expect(c.find("warning", "install", "uses netavark").Remedy).To(Equal("ip-masq install --podman"))
	},
		Entry("by its own choice", "/var/lib/containers/storage/defaultNetworkBackend", "netavark"),
		Entry("by a setting", "/etc/containers/containers.conf", "[network]\nnetwork_backend = \"netavark\"\n"),
	)

	DescribeTable("warns of another network without the entry only once it is in use", func(file, name string) {
		c := newClinic(lab.Nftables, network)
		Expect(c.EmptyFolders("/etc/containers", "/var/lib/containers")).To(Succeed())
		c.write("/var/lib/containers/storage/defaultNetworkBackend", "netavark")
		other := lab.NewNetwork(name, lab.Bridge("cni-"+name, "10.88.0.0/16"))
		c.write(file, other.JSON())
		c.expectContent()
		Must(c.RunContainer("pod", other))
		c.find("warning", "install", "network "+name+" ("+file+") has no ip-masq entry")
	},
		Entry("the one that Debian's podman brings", ConfDir+"87-podman-bridge.conflist", "podman"),
		Entry("the same, alone in its folder", "/opt/cni/config/87-podman-bridge.conflist", "podman"),
		Entry("any other that is not the first", ConfDir+"100-crio-bridge.conflist", "crio"),
	)

	It("warns of a network without the entry that the next pod would get", func() {
		c := newClinic(lab.Nftables, network)
		c.write(ConfDir+"05-new.conflist", lab.NewNetwork("new", lab.Bridge("new0", "10.88.0.0/16")).JSON())
		c.find("warning", "install", "network new (")
	})

	It("replaces a copy of another version", func() {
		c := newClinic(lab.Nftables, network)
		c.write("/opt/cni/bin/ip-masq", "#!/bin/sh\n")
		c.cure("warning", "install", "another version or build")
		c.sh("cmp /opt/cni/bin/ip-masq " + c.Binary)
	})

	It("points to a second dataDir", func() {
		c := newClinic(lab.Nftables, network)
		c.write(ConfDir+"20-other.conflist", OtherPods(lab.Nftables, `{"dataDir": "/var/lib/cni/other"}`).JSON())
		result := c.try(c.find("warning", "install", "records are kept in /var/lib/cni/other"), "")
		Expect(result.Stdout).To(ContainSubstring("this report is of /var/lib/cni/other"))
	})

	Context("on a Nomad client", func() {
		var c *clinic
		nomad := NomadBridge()
		nomad.Name, nomad.Plugins[1]["bridge"] = "nomad", "nomad"
		BeforeEach(func() {
			c = newEmptyClinic(lab.Nftables, nomad)
			c.sh(writeExemptions + "; rm '" + clinicConflist + "'")
		})
		installWrapper := func() { Expect(c.Tool("install", "--nomad").Err()).To(Succeed()) }
		// restartAgent follows the advice. Nomad then sends a CHECK for each allocation.
		restartAgent := func(advice Diagnosis) {
			GinkgoHelper()
			_, after, _ := strings.Cut(advice.Remedy, `cni_path = "`)
			path, _, _ := strings.Cut(after, `"`)
			c.CNIPath = strings.Split(path, ":")
			for _, running := range []*lab.Container{c.web, c.db} {
				// portmap's own CHECK fails for a dual-stack container.
				Expect(running.Check(nomad.Without("firewall").Without("portmap"))).To(Succeed())
			}
		}

		It("finds that cni_path is not set, and is content once it is", func() {
			installWrapper()
			c.find("warning", "install", "no running allocation has come through it")
			c.admit()
			found := c.find("fault", "containers", "Nomad does not use the wrapper")
			c.paste(found, "")
			restartAgent(found)
			ExpectExempting(c.web)

			Expect(Complaints(c.Node)).To(BeEmpty(), "the older allocations' ipMasq does no harm")
			for _, running := range []*lab.Container{c.web, c.db} {
				Expect(running.Del(nomad)).To(Succeed())
				Expect(running.Kill()).To(Succeed())
			}
			c.sh("rm /var/run/cni/nomad/last_reserved_ip.*")
			c.admit()
			c.expectUnharmed()
			c.expectContent()
		})

		It("puts back a wrapper that has gone", func() {
			installWrapper()
			c.CNIPath = []string{"/opt/cni/ip-masq", "/opt/cni/bin"}
			c.admit()
			c.sh("rm -r /opt/cni/ip-masq")
			Must(c.RunContainer("bare", nomad))
			c.paste(c.find("fault", "containers", "the wrapper is not in its place"), "")
			ExpectExempting(Must(c.RunContainer("next", nomad)))
		})

		It("only warns of bridge-mode jobs beside a conflist of the same name", func() {
			chained := NomadBridge()
			chained.Name, chained.Plugins[1]["bridge"], chained.Plugins[1]["ipMasq"] = "nomad", "nomad", false
			chained.Plugins = append(chained.Plugins, lab.Nftables.Plugin(`{}`))
			c.write("/opt/cni/config/nomad.conflist", chained.JSON())
			c.admit()
			Must(c.RunContainer("chained", chained))
			found := Complaints(c.Node)
			Expect(found).To(ConsistOf(BeFinding("warning", "containers", `mode = "bridge"`)))
			c.paste(found[0], "")
			restartAgent(c.find("fault", "containers", "Nomad does not use the wrapper"))
			ExpectExempting(c.web)

			By("both modes side by side, whichever had the latest job")
			Must(c.RunContainer("chained-too", chained))
			Expect(Complaints(c.Node)).To(BeEmpty())
		})
	})
})
