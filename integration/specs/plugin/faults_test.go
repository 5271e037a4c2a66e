package plugin_test

import (
	"maps"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("Faults", func(backend lab.Backend) {
	var node *lab.Node
	var web, db *lab.Container
	network := Pods(backend, Exempting)
	BeforeEach(func() {
		node = NewNode(backend)
		// A small disk of its own, which a spec can fill or make read-only.
		Expect(node.Sh("mkdir " + lab.DataDir + "; mount -t tmpfs -o size=1m disk " + lab.DataDir)).To(Succeed())
		web, db = Must(node.RunContainer("web", network)), StartWithout(node, "db", network)
	})

	// expectSurvives checks the promises for a fault that stops every ADD: a clear
	// error, running containers unharmed, a DEL that succeeds, and no lasting loss.
	expectSurvives := func(mend func(), words ...string) {
		GinkgoHelper()
		Expect(withinBound(node, db.Call("ADD", network))).To(FailWith(0, words...))
		ExpectUntranslated(db)
		ExpectExempting(web)
		Expect(web.Del(network)).To(Succeed())

		mend()
		Expect(node.Plugin(WithHostPort(db.Call("ADD", network))).Err()).To(Succeed())
		ExpectExempting(db)
		Expect(db.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	}
	run := func(script string) func() {
		return func() { Expect(node.Sh(script)).To(Succeed()) }
	}

	It("a full disk", func() {
		Expect(node.Sh("cat /dev/zero >" + lab.DataDir + "/filler")).To(MatchError(ContainSubstring("No space")))
		expectSurvives(run("rm "+lab.DataDir+"/filler"), lab.DataDir, "no space")
	})

	It("a read-only disk", func() {
		run("mount -o remount,ro " + lab.DataDir)()
		Expect(node.Plugin(db.Call("STATUS", network))).To(FailWith(0, lab.DataDir))
		expectSurvives(run("mount -o remount,rw "+lab.DataDir), lab.DataDir, "read-only")
	})

	if backend != lab.Nftables {
		It("a missing iptables", NeedsRealIptables, func() {
			undo := HideSbin(node)
			Expect(node.Plugin(db.Call("STATUS", network))).To(FailWith(0, "iptables"))
			expectSurvives(undo, "iptables")
		})

		It("an iptables that fails", NeedsRealIptables, func() {
			expectSurvives(ProbedInterposer(node, web, network)("echo out of memory >&2; exit 1", "iptables-restore", "ip6tables-restore"), "out of memory")
		})

		It("an iptables that fails for the second family", NeedsRealIptables, func() {
			expectSurvives(ProbedInterposer(node, web, network)("echo out of memory >&2; exit 1", "ip6tables-restore"), "out of memory")
		})
	}

	if backend == lab.NFT {
		It("an iptables that hangs", NeedsRealIptables, Slow, func() {
			undo := ProbedInterposer(node, web, network)("exec sleep 600", "iptables-restore")
			Expect(withinBound(node, db.Call("ADD", network))).To(FailWith(0, "iptables"))
			undo()
			Expect(node.Plugin(db.Call("ADD", network)).Err()).To(Succeed())
			ExpectExempting(web)
			ExpectExempting(db)
		})
	}

	files := map[string]string{"record": "attachments/*", "address index": "addresses/*", "state file": "state.json", "stored policy": "policies/*"}
	if backend.NoComments {
		files = map[string]string{"record": "attachments/*", "mapping file": "mapping.json"}
	}
	for _, what := range slices.Sorted(maps.Keys(files)) {
		DescribeTable("a running container outlives its "+what+" being", func(damage string) {
			Expect(node.Sh(`cd ` + lab.DataDir + `; files=$(find ` + files[what] + ` ! -type d); test -n "$files"
				for file in $files; do ` + damage + `; done`)).To(Succeed())

			Expect(node.Plugin(WithHostPort(db.Call("ADD", network))).Err()).To(Succeed())
			Expect(node.Plugin(lab.GC(network, web, db)).Err()).To(Succeed())
			ExpectExempting(db)
			Expect(db.Del(network)).To(Succeed())
			node.Tool("sync") // it may report the damage
			ExpectExempting(web)

			Expect(web.Del(network)).To(Succeed())
			Expect(node.Leftovers()).To(BeEmpty())
		},
			Entry("torn", `head -c 20 $file >torn || true; mv torn $file`),
			Entry("corrupt", `rm $file; printf '\0\377[]' >$file`),
			Entry("deleted", `rm $file`),
		)
	}

	It("a running container outlives the loss of the whole data folder", func() {
		run("rm -r " + lab.DataDir + "/*")()
		Expect(node.Plugin(db.Call("ADD", network)).Err()).To(Succeed())
		Expect(db.Del(network)).To(Succeed())
		ExpectExempting(web)
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("a record from a newer version is left alone, with a clear message", func() {
		path := RecordOf(node, web)
		newer := lab.Config{}.With(Must(node.ReadFile(path))).With(`{"version": 999}`).JSON()
		Expect(node.WriteFile(path, newer)).To(Succeed())

		Expect(node.Plugin(web.Call("CHECK", network))).To(FailWith(0, "999", "newer"))
		Expect(node.Plugin(web.Call("ADD", network))).To(FailWith(0, "999", "newer"))
		Expect(node.Plugin(WithHostPort(db.Call("ADD", network))).Err()).To(Succeed())
		Expect(node.Plugin(web.Call("DEL", network)).Err()).To(Succeed())
		node.Plugin(lab.GC(network)) // it may report the record
		Expect(node.ReadFile(path)).To(Equal(newer))
		ExpectExempting(web)
	})
})

var _ = OnBackends([]lab.Backend{lab.NFT, lab.Legacy}, "A node with no IPv6 NAT", func(backend lab.Backend) {
	It("serves IPv4 containers, and clearly refuses one that needs it", NeedsRealIptables, func() {
		node := NewNode(backend)
		undo := NewInterposer(node)(`
			case "$*" in *--version*) exec $real "$@";; esac
			echo "ip6tables: can't initialize ip6tables table 'nat': Table does not exist (do you need to insmod?)" >&2; exit 3`,
			"ip6tables", "ip6tables-save", "ip6tables-restore")
		network := Pods(backend, Exempting)
		onlyV4 := lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4), backend.Plugin(Exempting))
		web, db := Must(node.RunContainer("web", onlyV4)), StartWithout(node, "db", network)
		ExpectExempting(web)
		Expect(web.Check(onlyV4)).To(Succeed())
		Expect(node.Plugin(db.Call("STATUS", network)).Err()).To(Succeed())

		Expect(node.Plugin(db.Call("ADD", network))).To(FailWith(0, "IPv6", "enableIPv6"))
		ExpectUntranslated(db)
		Expect(node.Records()).To(HaveLen(1))

		Expect(node.Plugin(db.Call("ADD", Pods(backend, `{"enableIPv6": false}`))).Err()).To(Succeed())
		Expect(db.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4))
		Expect(node.Plugin(lab.GC(network)).Err()).To(Succeed())
		undo()
		Expect(node.Leftovers()).To(BeEmpty())
	})
})
