package learner

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/dnshold"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/policy"
)

// fakeSets is for what the specs cannot time: a lookup in the midst of a change to the rules.
type fakeSets map[netip.Addr]bool

func (s fakeSets) Commit(edits ...dnshold.Edit) error {
	for _, edit := range edits {
		for _, addr := range edit.Add {
			s[addr] = true
		}
		for _, addr := range edit.Remove {
			delete(s, addr)
		}
	}
	return nil
}

func (fakeSets) Uses(dnshold.Target, netip.Addr) uint64 { return 0 }

var server = netip.MustParseAddr("192.0.2.1")

func learner(t *testing.T) (s *shelf, kernel fakeSets, learn func(name string) error) {
	kernel = fakeSets{}
	s, hosts := newShelf(learnt.Store{Dir: t.TempDir()}, kernel), policy.Hosts{"*.example", "*.other"}
	_, set := plan.LearntSets("pods", plan.IPv4, hosts)
	s.census.flows = func(func(conntrack.Flow)) error { return nil }
	s.shared.hosts, s.shared.targets = hosts, []dnshold.Target{{Set: set}}
	return s, kernel, func(name string) error {
		NewWithT(t).Expect(s.learn(s.shared, []dns.Answer{{Names: []string{name}, Records: []dns.Record{{Addr: server}}}}, time.Now())).To(Succeed())
		return s.shared.publish()
	}
}

func TestNewsIsWrittenDownAndThenWaitsForAPauseToEnd(t *testing.T) {
	g := NewWithT(t)
	s, kernel, learn := learner(t)
	b := s.shared
	resume := b.store.Pause()
	for range 2 {
		g.Expect(learn("a.example")).To(MatchError(errPaused))
	}
	g.Expect(b.store.Count(b.key)).To(Equal(1))
	g.Expect(kernel).To(BeEmpty())
	resume()
	g.Expect(learn("a.example")).To(Succeed())
	g.Expect(kernel).To(HaveKey(server))

	defer b.store.Pause()()
	g.Expect(learn("a.example")).To(Succeed(), "what is known need not wait")
}

func TestAnAddressThatAgesDuringAPauseGoesAfterIt(t *testing.T) {
	g := NewWithT(t)
	s, kernel, learn := learner(t)
	g.Expect(learn("a.example")).To(Succeed())
	later, resume := time.Now().Add(61*time.Minute), s.store.Pause()
	s.review(later)
	g.Expect(kernel).To(HaveKey(server))
	resume()
	s.review(later)
	g.Expect(kernel).To(BeEmpty())
}

func TestAnAddressKeepsFewNamesButOneForEachHost(t *testing.T) {
	g := NewWithT(t)
	s, _, learn := learner(t)
	b := s.shared
	g.Expect(learn("a.other")).To(Succeed())
	for i := range 3000 {
		g.Expect(learn(fmt.Sprintf("n%d.example", i))).To(Succeed())
	}
	g.Expect((&learnt.Reader{Store: b.store}).All(b.key)).To(ConsistOf(HaveField("Names", []string{"a.other", "n2997.example", "n2998.example", "n2999.example"})))
	g.Expect(b.lines).To(BeNumerically("<", 1100))
}
