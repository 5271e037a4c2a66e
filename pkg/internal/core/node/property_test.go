package node_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/backend/fake"
	"ip-masq/pkg/policy"
)

var seeds = flag.Int("seeds", 40, "how many random histories to try")

// policies has one that masquerades flow's server, and one that does not.
var policies = map[bool]string{true: "{}", false: "nonMasqueradeCIDRs: [203.0.113.0/24]"}

// history is a node to which random things happen, and what must be true of it afterwards.
type history struct {
	*fixture
	random *rand.Rand
	// programs holds the rules that each policy gives an IPv4 address.
	programs map[bool]string
	// masquerades says which policy is in the file. If steady, that and the state are left alone.
	masquerades, steady bool
	// running holds each container by the number of its address.
	running      map[int]string
	saved        fake.Contents
	right, wrong []conntrack.Flow
	count        uint16
}

func TestOneSyncMendsAnyHistory(t *testing.T) {
	programs := map[bool]string{}
	for masquerades, text := range policies {
		f := newFixture(t)
		f.writePolicy(text)
		f.run("a")
		programs[masquerades] = f.program(2)
	}
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			h := history{
				fixture: newFixture(t), random: rand.New(rand.NewPCG(uint64(seed), 0)),
				programs: programs, masquerades: true, steady: seed%2 == 0, running: map[int]string{},
			}
			for range 50 {
				t.Log(h.step())
			}
			h.expectMendedBySync()
		})
	}
}

func (h *history) step() string {
	n := 2 + h.random.IntN(4)
	id, runs := h.running[n]
	h.count++
	switch choice := h.random.IntN(14); {
	case choice < 8 && !runs:
		id = fmt.Sprint("c", h.count)
		h.running[n] = id
		var err error
		mishap := h.withMishap(func() { err = h.start(id, n) })
		if err != nil || mishap == killed {
			h.stop(n, true)
		}
		return fmt.Sprint("ADD ", id, " at ", n, mishap)
	case choice < 4:
		return h.open(n)
	case choice == 4:
		h.stop(n, false)
		return id + " dies"
	case choice == 5:
		mishap := h.withMishap(func() { h.node.Del(attachment(id), "") })
		h.stop(n, false)
		return "DEL " + id + mishap
	case choice == 6 && !h.steady:
		return "ADD again " + id + h.withMishap(func() { _ = h.add(id, n) })
	case choice <= 7:
		return "sync" + h.withMishap(func() { _, _ = h.node.Sync(false) })
	case choice == 8:
		return "gc" + h.withMishap(func() { _, _ = h.node.Sweep(sweep.Request{}, false, false) })
	case choice == 9:
		h.saved = h.table.Contents
		return "save"
	case choice == 10:
		h.table.Contents = h.saved
		if !h.node.LooksFlushed() {
			// The very rules that were lost are back, and nothing shows that there was a gap.
			h.wrong = nil
		}
		return "restore"
	case choice == 11 || h.steady:
		h.table.Contents = fake.Contents{}
		return "flush"
	case choice == 12 && h.random.IntN(2) == 0:
		h.loseState()
		return "the state is lost"
	}
	h.masquerades, h.wrong = !h.masquerades, nil
	h.writePolicy(policies[h.masquerades])
	return "edit"
}

const killed, refused = ", killed", ", refused"

// withMishap now and then kills a call at a commit, or has the kernel refuse one. It says which came to pass.
func (h *history) withMishap(call func()) (mishap string) {
	switch countdown := h.random.IntN(12); {
	case countdown < 3:
		h.kernel.AtCommit = func() {
			countdown--
			if countdown < 0 {
				panic(killed)
			}
		}
	case countdown == 3:
		h.table.Faults, mishap = []error{backend.ErrBusy}, refused
	}
	defer func() {
		h.kernel.AtCommit, h.table.Faults = nil, nil
		if cause := recover(); cause != nil {
			h.Expect(cause).To(Equal(killed))
			mishap = killed
		}
	}()
	call()
	return mishap
}

func (h *history) stop(n int, withDEL bool) {
	if withDEL {
		h.node.Del(attachment(h.running[n]), "")
	}
	h.kill(h.running[n])
	delete(h.running, n)
	isOwn := func(f conntrack.Flow) bool { return f.Involves(v4(n)) }
	h.right, h.wrong = slices.DeleteFunc(h.right, isOwn), slices.DeleteFunc(h.wrong, isOwn)
}

// open makes a connection, with the source that the kernel's rules give it now.
func (h *history) open(n int) string {
	r, err := h.host.Records.Load(attachment(h.running[n]).Key())
	h.Expect(err).NotTo(HaveOccurred())
	p, err := h.host.Revisions.PolicyOf(r)
	h.Expect(err).NotTo(HaveOccurred())
	f := flow(v4(n), h.count, h.source(n, h.program(n) == h.programs[true]))
	isRight := f.Reply.Destination.Addr() == h.source(n, p.Decide(r.Subject(), policy.Flow{Source: v4(n), Destination: f.Reply.Source.Addr()}).Verdict != policy.Keep)
	if isRight {
		h.right = append(h.right, f)
	} else {
		// Where a policy may have changed, one that has had an answer cannot be told from an older one.
		f.Answered = h.steady
		h.wrong = append(h.wrong, f)
	}
	h.kernel.Flows = append(h.kernel.Flows, f)
	return fmt.Sprint("flow ", h.count, " from ", n, ", right: ", isRight)
}

func (h *history) source(n int, masqueraded bool) netip.Addr {
	if masqueraded {
		return nodeAddress
	}
	return v4(n)
}

func (h *history) expectMendedBySync() {
	h.Expect(h.sync().Faults).To(BeEmpty())
	ids := slices.Collect(maps.Values(h.running))
	h.Expect(h.recorded()).To(ConsistOf(ids))
	h.Expect(h.table.Rules).To(HaveLen(2 * len(ids)))
	for n, id := range h.running {
		h.Expect(h.table.Rules[v4(n)]).To(Equal(fake.Rules{Key: attachment(id).Key(), Names: attachment(id), Program: h.programs[h.masquerades]}))
		h.Expect(h.check(id)).To(Succeed())
	}
	for _, f := range h.right {
		h.Expect(h.kernel.Flows).To(ContainElement(f), "a right flow was ended")
	}
	for _, f := range h.wrong {
		if isMasqueraded := f.Reply.Destination.Addr() == nodeAddress; isMasqueraded != h.masquerades {
			h.Expect(h.kernel.Flows).NotTo(ContainElement(f), "a flow has a wrong source")
		}
	}
	commits := h.table.Commits
	h.Expect(h.sync().Repaired).To(BeEmpty())
	h.Expect(h.table.Commits).To(Equal(commits))
}
