package repair_test

import (
	"sync/atomic"
	"syscall"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnEachBackend("sync", func(backend lab.Backend) {
	var node *lab.Node
	var web *lab.Container
	network := Pods(backend, `{}`)
	writePolicy := func(content string) {
		GinkgoHelper()
		Expect(node.WriteFile(PolicyFile, content)).To(Succeed())
	}
	BeforeEach(func() {
		node = NewNode(backend)
		writePolicy(ExemptingFile)
		web = Must(node.RunContainer("web", network))
	})
	dial := func(protocol, to string) *lab.Conn {
		conn := Must(web.Dial(lab.Flow{Protocol: protocol, To: to}))
		DeferCleanup(conn.Close)
		Must(conn.Ask())
		return conn
	}
	sourceOf := func(conn *lab.Conn) string { return Must(conn.Ask()).Source.Addr().String() }

	It("moves running containers to the current policy, while open connections go on", func() {
		stream, datagrams := dial(lab.TCP, ElsewhereV4), dial(lab.UDP, ExemptV4)
		writePolicy(SwappedFile)
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectSources(web, map[string]string{ExemptV4: lab.NodeV4, ElsewhereV4: PodV4, ExemptV6: lab.NodeV6})
		Expect(sourceOf(stream)).To(Equal(lab.NodeV4))
		Expect(sourceOf(datagrams)).To(Equal(PodV4))

		Expect(web.Check(network)).To(Succeed())
		Expect(node.Rules()).NotTo(ContainSubstring("10.240.0.0"))
		Expect(web.Del(network)).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("keeps each container's conflist settings, workload and request", func() {
		db := Must(node.NewContainer("db")).Arg("TEAM", "blue").Arg("IP_MASQ_NON_MASQUERADE_CIDRS", "10.1.0.0/16")
		Expect(db.Add(OtherPods(backend, `{"nonMasqueradeCIDRs": ["10.2.0.0/16"], "allowRequests": {"nonMasqueradeCIDRs": ["10.0.0.0/8"]}}`))).To(Succeed())
		writePolicy("workloads: [{match: {TEAM: blue}, nonMasqueradeCIDRs: [10.3.0.0/16]}]\n")
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectSources(db, map[string]string{"10.1.0.9": db.V4(), "10.2.0.9": db.V4(), "10.3.0.9": db.V4(), ExemptV4: lab.NodeV4})
		ExpectSources(web, map[string]string{"10.1.0.9": lab.NodeV4, "10.2.0.9": lab.NodeV4, "10.3.0.9": lab.NodeV4})
	})

	It("with --flush-conntrack starts afresh the flows whose verdict changed, and only those", func() {
		changed, changedV6, same := dial(lab.UDP, ExemptV4), dial(lab.UDP, ExemptV6), dial(lab.UDP, "10.128.0.9")
		writePolicy(SwappedFile)
		Expect(node.Tool("sync", "--flush-conntrack").Err()).To(Succeed())
		Expect(node.Run("conntrack", "--dump", "--orig-dst", "10.128.0.9")).To(ContainSubstring("udp"))
		Expect(sourceOf(changed)).To(Equal(lab.NodeV4))
		Expect(sourceOf(changedV6)).To(Equal(lab.NodeV6))
		Expect(sourceOf(same)).To(Equal(lab.NodeV4))
	})

	It("restores flushed rules, and is silent when nothing changes", func() {
		Expect(node.Flush(backend)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(Succeed())
		ExpectExempting(web)
		Expect(node.Tool("sync")).To(And(HaveField("Code", 0), HaveField("Stdout", ""), HaveField("Stderr", "")))
	})

	It("reports a bad file, and still repairs with the last good policy", func() {
		writePolicy("nonMasqueradeCIDRs: [")
		Expect(node.Flush(backend)).To(Succeed())
		Expect(node.Tool("sync").Err()).To(MatchError(And(ContainSubstring("exit status 1"), ContainSubstring(PolicyFile))))
		ExpectExempting(web)
	})

	It("shows a client only the old or the new verdict during 100 flips", Slow, func() {
		// With a gap in our rules, the rival's address would show.
		InBothFamilies(node, "$iptables -t nat -A POSTROUTING -j SNAT --to-source $to", map[string][2]string{"to": {"192.0.2.200", "2001:db8:1::200"}})
		const always = "masqueradeCIDRs: [0.0.0.0/0, '::/0']\nnonMasqueradeCIDRs: [10.240.0.0/16, 'fd00:240::/32'"
		policies := []string{always + "]\n", always + ", 203.0.113.0/24, '2001:db8:113::/48']\n"}
		allowed := map[string][]string{
			ExemptV4: {PodV4}, ExemptV6: {PodV6}, "10.128.0.9": {lab.NodeV4},
			ElsewhereV4: {lab.NodeV4, PodV4}, ElsewhereV6: {lab.NodeV6, PodV6},
		}
		flipTo := func(flip int) {
			writePolicy(policies[flip%2])
			Expect(node.Tool("sync").Err()).To(Succeed())
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(allowed[ElsewhereV4][flip%2]))
		}
		flipTo(0)

		var done atomic.Bool
		flip := func() {
			defer done.Store(true)
			for flip := 1; flip <= 100; flip++ {
				flipTo(flip)
			}
		}
		connect := func() {
			for !done.Load() {
				for to, sources := range allowed {
					Expect(web.SeenBy(to)).To(BeElementOf(sources), to)
				}
			}
		}
		Concurrently(2, func(i int) { []func(){flip, connect}[i]() })
	})

	// Eventually gives up long before the default resyncInterval, so only an event
	// can explain a change.
	Describe("--watch", func() {
		var watcher *lab.Process
		eventuallySeen := func(source string) {
			GinkgoHelper()
			Eventually(web.SeenBy).WithArguments(ElsewhereV4).Should(Equal(source), func() string { return watcher.Output() })
		}
		watch := func(moreSettings string) {
			writePolicy(SwappedFile + moreSettings)
			watcher = Must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))
			eventuallySeen(PodV4)
			// On iptables-nft packets show the move before the round's last commit.
			Eventually(watcher.Output).Should(ContainSubstring("moved"))
		}

		It("follows files that are replaced, written in place, removed with their folder, or swapped by kubelet", func() {
			watch("")
			writePolicy(ExemptingFile)
			eventuallySeen(lab.NodeV4)
			Expect(node.Sh("echo '  - 203.0.113.0/24' >>" + PolicyFile)).To(Succeed())
			eventuallySeen(PodV4)

			Expect(node.Sh("rm -r " + lab.PolicyDir)).To(Succeed())
			MountConfigMap(node, "first", ExemptingFile)
			eventuallySeen(lab.NodeV4)
			MountConfigMap(node, "second", SwappedFile)
			eventuallySeen(PodV4)
		})

		It("follows the files of a network that first appears after it has started", func() {
			watch("")
			const file = "/etc/cni/other/policy.yaml"
			Expect(node.WriteFile(file, ExemptingFile)).To(Succeed())
			db := Must(node.RunContainer("db", OtherPods(backend, `{"configPaths": ["`+file+`"]}`)))
			Expect(node.WriteFile(file, SwappedFile)).To(Succeed())
			Eventually(db.SeenBy).WithArguments(ElsewhereV4).Should(Equal(db.V4()))
		})

		if backend == lab.Nftables {
			It("puts the rules back after each flush", func() {
				watch("")
				for range 2 {
					Expect(node.Flush(backend)).To(Succeed())
					Eventually(web.SeenBy).WithArguments(ExemptV4).Should(Equal(lab.NodeV4))
				}
			})
		}

		It("repairs and sweeps every resyncInterval, and is silent otherwise", Slow, func() {
			dead := Must(node.RunContainer("dead", network))
			watch("resyncInterval: 1s\n")
			Expect(node.Flush(backend)).To(Succeed())
			Eventually(web.SeenBy).WithArguments(ExemptV4).Should(Equal(lab.NodeV4))
			Expect(dead.Kill()).To(Succeed())
			Eventually(node.Records).Should(HaveLen(1))
			// It is that round's last line. The repair's line may name the container too.
			Eventually(watcher.Output).Should(MatchRegexp(`msg=swept .*containerID=dead .*\n`))
			Consistently(watcher.Output, "2500ms").Should(Equal(watcher.Output()))
		})

		It("outlives a bad file and a busy lock", func() {
			watch("")
			writePolicy("nonMasqueradeCIDRs: [")
			Eventually(watcher.Output).Should(ContainSubstring(PolicyFile))
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(PodV4))

			holder := HoldLock(node, NodeLock)
			writePolicy(ExemptingFile)
			AwaitLockWaiter(node, NodeLock)
			Expect(web.SeenBy(ElsewhereV4)).To(Equal(PodV4))
			holder.Kill()
			eventuallySeen(lab.NodeV4)
		})

		DescribeTable("stops on SIGTERM and leaves the rules in place", func(lockIsBusy bool) {
			watch("")
			if lockIsBusy {
				HoldLock(node, NodeLock)
				writePolicy(ExemptingFile)
				AwaitLockWaiter(node, NodeLock)
			}
			Expect(watcher.Signal(syscall.SIGTERM)).To(Succeed())
			Eventually(watcher.Exited, "5s").Should(BeTrue())
			Expect(watcher.Wait().Err()).To(Succeed())
			ExpectSources(web, map[string]string{ExemptV4: lab.NodeV4, ElsewhereV4: PodV4})
		},
			Entry("when idle", false),
			Entry("while it waits for the lock", true),
		)
	})
})
