package policy_test

import (
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("Bad input", func() {
	network := Pods(lab.Nftables, Exempting)
	setting := func(object string) func(*lab.Call) {
		return func(call *lab.Call) { call.Input = call.Input.With(object) }
	}

	DescribeTable("gets its error code, names the cause and changes nothing", func(spoil func(*lab.Call), code int, words ...string) {
		node := NewNode(lab.Nftables)
		web := Must(node.RunContainer("web", network))
		before := Must(node.Leftovers())

		// The spoilt call repeats a good one, whose rules must stay as they are.
		call := web.Call("ADD", network)
		spoil(&call)
		Expect(node.Plugin(call)).To(FailWith(uint(code), words...))
		Expect(node.Leftovers()).To(Equal(before))
		ExpectExempting(web)
	},
		Entry("no prevResult", func(call *lab.Call) { delete(call.Input, "prevResult") }, 7, "prevResult"),
		Entry("a prevResult that is no result", setting(`{"prevResult": {"ips": "10.244.1.2"}}`), 6, "prevResult"),
		Entry("a malformed address in prevResult", setting(`{"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.244.1/24"}]}}`), 6, "10.244.1/24"),
		Entry("a list of the wrong type", setting(`{"nonMasqueradeCIDRs": {"a": 1}}`), 7, "nonMasqueradeCIDRs"),
		Entry("a switch of the wrong type", setting(`{"masquerade": "sometimes"}`), 7, "masquerade", "sometimes"),
		Entry("a malformed range", setting(`{"masqueradeCIDRs": ["10.0.0.0/8", "10.1.2/8"]}`), 7, "masqueradeCIDRs", "10.1.2/8"),
		Entry("a range in both lists", setting(`{"masqueradeCIDRs": ["10.240.0.0/16"]}`), 7, "10.240.0.0/16"),
		Entry("a misspelt key", setting(`{"nonMasqueradeCIDR": ["10.0.0.0/8"]}`), 7, "nonMasqueradeCIDRs"),
		Entry("an unknown back end", setting(`{"backend": "ipfw"}`), 7, "backend", "ipfw", "nftables"),
		Entry("ports out of range", setting(`{"toPorts": "1024-70000"}`), 7, "toPorts", "70000"),
		Entry("snat ports with no protocol", setting(`{"snat": [{"to": "192.0.2.9", "ports": [22]}]}`), 7, "protocol"),
		Entry("an interface name with a rule in it", setting(`{"masqueradeInterfaces": ["eth0 -j ACCEPT"]}`), 7, "masqueradeInterfaces"),
		Entry("a relative dataDir", setting(`{"dataDir": "records"}`), 7, "dataDir", "records"),
		Entry("over 8 MiB", func(call *lab.Call) { call.Input["note"] = strings.Repeat("x", 8<<20) }, 7, "8 MiB"),
		Entry("a version that is too old", setting(`{"cniVersion": "0.2.0"}`), 1, "0.2.0"),
		Entry("a version that is too new", setting(`{"cniVersion": "9.0.0"}`), 1, "9.0.0"),
		Entry("a network name with quotes", setting(`{"name": "po\"ds"}`), 7, "name"),
		Entry("a network name with a newline", setting(`{"name": "pods\n-F"}`), 7, "name"),
		Entry("a network name with a path", setting(`{"name": "../pods"}`), 7, "name"),
		Entry("a container ID with a path", func(call *lab.Call) { call.ContainerID = "../web" }, 4, "containerID"),
		Entry("a container ID with a newline", func(call *lab.Call) { call.ContainerID = "web\n" }, 4, "containerID"),
		Entry("no container ID", func(call *lab.Call) { call.ContainerID = "" }, 4, "CNI_CONTAINERID"),
		Entry("an interface with a path", func(call *lab.Call) { call.IfName = "../eth0" }, 4, "interface"),
		Entry("an unknown verb", func(call *lab.Call) { call.Verb = "REPLACE" }, 4, "REPLACE"),
		Entry("a GC list that is no list", func(call *lab.Call) {
			*call = lab.GC(network)
			call.Input["cni.dev/valid-attachments"] = "web"
		}, 6, "cni.dev/valid-attachments"),
	)

	DescribeTable("that is not a JSON object is a decoding failure", func(stdin string) {
		node := NewNode(lab.Nftables)
		command := node.Command(StartWithout(node, "web", network).Call("ADD", network))
		command.Stdin = stdin
		Expect(node.Exec(command)).To(FailWith(6))
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("nothing", ""),
		Entry("cut short", `{"cniVersion": "1.1.0", "name": "po`),
		Entry("a list", `[]`),
	)
})

var _ = InEachMode("Awkward but valid names", func(backend lab.Backend) {
	DescribeTable("stay text through ADD, CHECK, a save and restore, and GC with no record", func(name, id, ifName string) {
		node, network := NewNode(backend), Pods(backend, Exempting)
		web := StartWithout(node, "web", network)
		web.ID, web.IfName, network.Name = id, ifName, name
		web.Result.Interfaces[*web.Result.IPs[0].Interface].Name = ifName
		Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())
		Expect(Must(node.SaveRules(backend))()).To(Succeed())
		Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed())

		Expect(node.Sh("rm " + RecordOf(node, web))).To(Succeed())
		Expect(node.Plugin(lab.GC(network, web)).Err()).To(Succeed())
		ExpectExempting(web)
		Expect(node.Plugin(lab.GC(network)).Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	},
		Entry("longer than a comment or a file name", strings.Repeat("n", 300), strings.Repeat("c", 300), "eth0"),
		Entry("with quotes and escapes", "pods", "web", `e"'\$;#é`),
	)
})
