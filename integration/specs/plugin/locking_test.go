package plugin_test

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = InEachMode("Simultaneous calls", func(backend lab.Backend) {
	It("50 first ADDs all succeed and leave one jump to the node chain", Slow, func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		containers := make([]*lab.Container, 50)
		for i := range containers {
			containers[i] = StartWithout(node, fmt.Sprint("web", i), network)
		}
		allAtOnce := func(verb string) {
			Concurrently(len(containers), func(i int) {
				Expect(node.Plugin(containers[i].Call(verb, network)).Err()).To(Succeed())
			})
		}

		allAtOnce("ADD")
		for _, c := range containers {
			ExpectExempting(c)
		}
		if backend == lab.Nftables {
			Expect(strings.Count(Must(node.Rules()), "type nat hook postrouting")).To(Equal(2))
		} else {
			for _, command := range []string{"iptables", "ip6tables"} {
				Expect(node.Run(command, "-t", "nat", "-S", "POSTROUTING")).To(MatchRegexp(
					`^-P POSTROUTING ACCEPT\n.* -j CNI-IPMASQ\n.* -j CNI-IPMASQ-LATE\n$`))
			}
		}
		allAtOnce("DEL")
		Expect(node.Leftovers()).To(BeEmpty())
	})

	It("a kill at any instant of ADD or DEL leaves nothing after the next DEL or GC", Slow, func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		web := StartWithout(node, "web", network)
		add, del := web.Call("ADD", network), web.Call("DEL", network)
		// inside counts the kills that came after the call had taken the lock, and before its end.
		inside := map[string]int{}
		killAfter := func(delay time.Duration, call lab.Call) {
			process := Must(node.Start(node.Command(call)))
			time.Sleep(delay)
			_ = process.Signal(syscall.SIGKILL) // it may have ended
			killed := process.Wait().Code < 0
			if killed && strings.HasPrefix(Must(node.ReadFile(NodeLock)), strconv.Itoa(process.Pid())+" ") {
				inside[call.Verb]++
			}
		}
		Expect(node.Plugin(add).Err()).To(Succeed()) // pays for the probes
		Expect(node.Plugin(del).Err()).To(Succeed())

		const steps, rounds = 12, 20
		for attempt := time.Duration(0); attempt < steps || len(inside) < 2; attempt++ {
			Expect(attempt).To(BeNumerically("<", rounds*steps), "kills inside a call: %v", inside)
			// Timed each time, since the machine's load changes.
			adding, deleting := node.Plugin(add).Elapsed, node.Plugin(del).Elapsed
			step := attempt % steps
			cleanUp := []lab.Call{del, lab.GC(network)}[attempt%2]
			killAfter(adding*step/steps, add)
			Expect(node.Plugin(cleanUp).Err()).To(Succeed())
			Expect(node.Leftovers()).To(BeEmpty(), "%s after a killed ADD", cleanUp.Verb)

			Expect(node.Plugin(add).Err()).To(Succeed())
			ExpectExempting(web)
			killAfter(deleting*step/steps, del)
			Expect(node.Plugin(cleanUp).Err()).To(Succeed())
			Expect(node.Leftovers()).To(BeEmpty(), "%s after a killed DEL", cleanUp.Verb)
		}
	})
})

var _ = OnEachBackend("The node lock", func(backend lab.Backend) {
	var node *lab.Node
	var web, db *lab.Container
	network := Pods(backend, Exempting)
	BeforeEach(func() {
		node = NewNode(backend)
		web, db = Must(node.RunContainer("web", network)), StartWithout(node, "db", network)
	})
	expectADDWaitsFor := func(lock string) {
		GinkgoHelper()
		holder := HoldLock(node, lock)
		add := Must(node.Start(node.Command(db.Call("ADD", network))))
		AwaitLockWaiter(node, lock)
		ExpectUntranslated(db)
		holder.Kill()
		Expect(add.Wait().Err()).To(Succeed())
		ExpectExempting(db)
	}

	It("is waited for", func() { expectADDWaitsFor(NodeLock) })

	It("with a holder that hangs, fails ADD by its name, and leaves DEL's work to the sweep", Slow, func() {
		holder := HoldLock(node, NodeLock)
		del := Must(node.Start(node.Command(web.Call("DEL", network))))
		Expect(withinBound(node, db.Call("ADD", network))).To(FailWith(11, strconv.Itoa(holder.Pid())))
		Eventually(del.Exited, waitBound).Should(BeTrue())
		Expect(del.Wait().Err()).To(Succeed())

		holder.Kill()
		Expect(web.Del(network.Without("ip-masq"))).To(Succeed())
		Expect(node.Tool("gc").Err()).To(Succeed())
		Expect(node.Leftovers()).To(BeEmpty())
	})

	if backend == lab.Legacy {
		It("waits out another program's hold on the xtables lock", NeedsRealIptables, func() { expectADDWaitsFor("/run/xtables.lock") })

		It("gives up on an xtables lock that is never released", NeedsRealIptables, Slow, func() {
			holder := HoldLock(node, "/run/xtables.lock")
			Expect(withinBound(node, db.Call("ADD", network))).To(FailWith(11, "xtables"))
			holder.Kill()
			ExpectExempting(web)
			Expect(node.Plugin(db.Call("ADD", network)).Err()).To(Succeed())
			ExpectExempting(db)
		})
	}

	if backend != lab.Nftables {
		It("outlives any child that could still change the rules", NeedsRealIptables, func() {
			undo := ProbedInterposer(node, web, network)(`
				exec 9>/run/child-alive; flock 9
				input=$(cat); touch /run/child-started
				until [ -e /run/child-may-go ]; do sleep 0.02; done
				echo "$input" | $real "$@"; exit`, "iptables-restore")
			add := Must(node.Start(node.Command(db.Call("ADD", network))))
			Eventually(node.Glob).WithArguments("/run/child-started").ShouldNot(BeEmpty())
			Expect(add.Signal(syscall.SIGKILL)).To(Succeed())
			add.Wait()

			// Either the child is dead by now, or DEL waits for it.
			undo()
			deleting := Must(node.Start(node.Command(db.Call("DEL", network))))
			for deadline := time.Now().Add(time.Second); !deleting.Exited() && time.Now().Before(deadline); {
				time.Sleep(10 * time.Millisecond)
			}
			Expect(node.Sh("touch /run/child-may-go; flock /run/child-alive true")).To(Succeed())
			Expect(deleting.Wait().Err()).To(Succeed())

			ExpectUntranslated(db)
			Expect(web.Del(network)).To(Succeed())
			Expect(node.Leftovers()).To(BeEmpty())
		})
	}
})

// waitBound is less than the two minutes after which kubelet gives up.
const waitBound = 100 * time.Second

// withinBound makes a call that meets a hang, and fails the spec if it hangs too.
func withinBound(node *lab.Node, call lab.Call) lab.Result {
	GinkgoHelper()
	process := Must(node.Start(node.Command(call)))
	Eventually(process.Exited, waitBound).Should(BeTrue())
	return process.Wait()
}

var _ = Describe("a lock on another device with our lock's inode number", Label("nftables"), func() {
	It("is not blamed for the wait", Slow, func() {
		node, network := NewNode(lab.Nftables), Pods(lab.Nftables, Exempting)
		// Each tmpfs numbers its own inodes.
		Expect(node.Sh(`for dir in ` + lab.DataDir + ` /run/bystander; do mkdir -p $dir; mount -t tmpfs fresh $dir; touch $dir/lock; done`)).To(Succeed())
		if Must(node.Run("stat", "-c", "%i", NodeLock)) != Must(node.Run("stat", "-c", "%i", "/run/bystander/lock")) {
			SkipOutsideCI("needs Linux 5.9 to make two files with one inode number")
		}
		holder := HoldLock(node, NodeLock)
		// The kernel lists the newest lock of the lowest processor first.
		bystander := Must(node.Start(lab.Command{Args: []string{"sh", "-c",
			`exec taskset -c "$(awk '/^Cpus_allowed_list/ {print $2 + 0}' /proc/self/status)" flock --no-fork /run/bystander/lock sh -c 'echo held; exec sleep 600'`}}))
		Eventually(bystander.Output).Should(ContainSubstring("held"))

		add := StartWithout(node, "web", network).Call("ADD", network)
		Expect(withinBound(node, add)).To(FailWith(11, "process "+strconv.Itoa(holder.Pid())+" "))
	})
})
