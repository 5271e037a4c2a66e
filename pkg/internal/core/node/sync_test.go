package node_test

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/backend/fake"
)

func TestAnIdleSyncChangesNothing(t *testing.T) {
	f := newFixture(t)
	f.run("a", "b")
	commits := f.table.Commits
	f.writePolicy("{} # only a comment is new")
	report := f.sync()
	f.Expect(report.Moved).To(BeEmpty())
	f.Expect(report.Repaired).To(BeEmpty())
	f.Expect(report.Faults).To(BeEmpty())
	f.Expect(f.table.Commits).To(Equal(commits))
}

func TestSyncMovesEveryContainerInOneChange(t *testing.T) {
	f := newFixture(t)
	f.run("a", "b")
	commits := f.table.Commits
	f.writePolicy("nonMasqueradeCIDRs: [10.0.0.0/8]")
	report := f.sync()
	f.Expect(report.Moved).To(ConsistOf(attachment("a"), attachment("b")))
	f.Expect(report.Repaired).To(BeEmpty(), "a move is no drift")
	f.Expect(f.table.Commits).To(Equal(commits + 1))

	f.run("c")
	f.Expect([]string{f.program(2), f.program(3)}).To(HaveEach(f.program(4)))
	f.Expect(f.check("a")).To(Succeed())
}

func TestAContainersRulesDoNotDependOnThePoliciesThatItHasHad(t *testing.T) {
	f := newFixture(t)
	f.run("a")
	for i, policy := range []string{"nonMasqueradeCIDRs: [10.0.0.0/8]", "masquerade: false", "yieldMark: 0x10", "{}"} {
		f.writePolicy(policy)
		f.Expect(f.sync().Moved).To(HaveLen(1+i), policy)
		f.run(fmt.Sprint("new", i))
		f.Expect(f.program(2)).To(Equal(f.program(3+i)), policy)
		f.Expect(f.check("a")).To(Succeed())
	}
}

func TestSyncRepairsDrift(t *testing.T) {
	for name, c := range map[string]struct {
		damage     func(*fake.Contents)
		checkFails bool
	}{
		"a flush":         {func(c *fake.Contents) { *c = fake.Contents{} }, true},
		"a missing rule":  {func(c *fake.Contents) { delete(c.Rules, v6(2)) }, true},
		"an edited rule":  {func(c *fake.Contents) { c.Rules[v4(2)] = fake.Rules{Key: attachment("a").Key()} }, true},
		"displaced jumps": {func(c *fake.Contents) { c.Displaced = true }, false},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.run("a", "b")
			whole := maps.Clone(f.table.Rules)
			c.damage(&f.table.Contents)
			f.Expect(f.check("a") != nil).To(Equal(c.checkFails))

			f.Expect(f.sync().Repaired).To(ConsistOf(HaveField("Place", "nftables")))
			f.Expect(f.table.Rules).To(Equal(whole))
			f.Expect(f.table.Displaced).To(BeFalse())
			f.Expect(f.sync().Repaired).To(BeEmpty())
			f.Expect(f.repairs()).To(BeEquivalentTo(1))
		})
	}
}

func TestAPreviewTellsWhatSyncThenDoes(t *testing.T) {
	f := newFixture(t)
	f.run("a", "dead")
	f.kill("dead")
	f.writePolicy("masquerade: false")
	delete(f.table.Rules, v4(2))
	commits := f.table.Commits

	preview, err := f.node.PreviewSync()
	f.Expect(preview.Faults, err).To(BeEmpty())
	f.Expect(f.table.Commits).To(Equal(commits))
	f.Expect(f.recorded()).To(ConsistOf("a", "dead"))

	done := f.sync()
	f.Expect(done.Moved).To(And(HaveLen(1), Equal(preview.Moved)))
	f.Expect(done.Repaired).To(And(HaveLen(1), Equal(preview.Repaired)))
	f.Expect(done.Swept).To(And(HaveLen(1), Equal(preview.Swept)))
}

func TestABadEditFailsSyncButNotTheRepair(t *testing.T) {
	f := newFixture(t)
	f.run("a")
	before := f.program(2)
	f.writePolicy("nonMasqueradeCIDRs: [nonsense]")
	f.table.Contents = fake.Contents{}
	f.Expect(f.node.LooksFlushed()).To(BeTrue())
	f.Expect(f.sync().Faults).To(ConsistOf(ContainSubstring("stays on its last good policy")))
	f.Expect(f.program(2)).To(Equal(before))
	f.Expect(f.node.LooksFlushed()).To(BeFalse())
}

func TestACallUnderWayIsNotTakenForAFlush(t *testing.T) {
	f := newFixture(t)
	f.run("a")
	whole := f.table.Contents
	f.host.OpenKernel = func(access backend.Access) backend.Kernel {
		f.table.Contents = fake.Contents{}
		if callHasEnded := len(access.Lock) > 0; callHasEnded {
			f.table.Contents = whole
		}
		return f.kernel.Open(access)
	}
	f.Expect(node.On(f.host).LooksFlushed()).To(BeFalse())
}

func TestTheNextSyncFinishesAMoveThatFailed(t *testing.T) {
	f := newFixture(t)
	f.writePolicy("backend: iptables")
	f.run("a")
	before6 := f.kernel.At(iptables6).Rules[v6(2)]
	f.writePolicy("{backend: iptables, masquerade: false}")
	f.kernel.At(iptables4).Faults = []error{errors.New("out of memory")}
	f.Expect(f.sync().Faults).To(ConsistOf(ContainSubstring("out of memory")))
	f.Expect(f.kernel.At(iptables6).Rules[v6(2)]).NotTo(Equal(before6), "one rule set does not hold up another")
	f.Expect(f.check("a")).NotTo(Succeed())

	f.Expect(f.sync().Faults).To(BeEmpty())
	f.Expect(f.check("a")).To(Succeed())
}

func TestSyncTakesAwayAFamilyThatIsTurnedOff(t *testing.T) {
	f := newFixture(t)
	f.writePolicy("backend: iptables")
	f.run("a")
	f.writePolicy("{backend: iptables, enableIPv6: false}")
	f.Expect(f.sync().Moved).To(HaveLen(1))
	f.Expect(f.ruled(iptables4)).To(ConsistOf("a"))
	f.Expect(f.kernel.At(iptables6).Contents).To(BeZero())
}

func TestSyncSweepsTheDeadWithTheirPortsAndFlows(t *testing.T) {
	f := newFixture(t)
	f.run("live", "dead")
	for n, id := range map[int]string{2: "live", 3: "dead"} {
		f.kernel.Claims = append(f.kernel.Claims, backend.Claim{Plugin: backend.Portmap, Owner: attachment(id), Addr: v4(n)})
		f.kernel.Flows = append(f.kernel.Flows, conntrack.Flow{Original: conntrack.Tuple{Source: netip.AddrPortFrom(v4(n), 1)}})
	}
	f.kill("dead")
	f.Expect(f.sync().Swept).To(And(HaveLen(2), HaveEach(HaveField("ContainerID", "dead"))))
	f.Expect(f.ruled(nftables)).To(ConsistOf("live"))
	f.Expect(f.recorded()).To(ConsistOf("live"))
	f.Expect(f.kernel.Claims).To(ConsistOf(HaveField("Addr", v4(2))))
	f.Expect(f.kernel.Flows).To(ConsistOf(HaveField("Original.Source.Addr()", v4(2))))
}

func TestSyncRefusesFromAnotherNamespace(t *testing.T) {
	f := newFixture(t)
	f.run("a")
	f.stack.NetNS++
	f.kill("a")
	_, err := f.node.Sync(false)
	f.Expect(err).To(MatchError(ContainSubstring("run the command there")))
	f.Expect(f.recorded()).To(ConsistOf("a"))
}
