package node_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend/fake"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/revisions"
)

// serversRange holds flow's server.
var serversRange = netip.MustParsePrefix("203.0.113.0/24")

// inCluster is a node whose policy exempts the cluster's ranges.
type inCluster struct {
	*fixture
	writer *facts.Writer
}

func newInCluster(t *testing.T) inCluster {
	f := newFixture(t)
	f.writePolicy("nonMasqueradeCIDRs: [kubernetes-pods, kubernetes-nodes]")
	writer, err := f.host.Facts.Cluster().Writer()
	f.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(writer.Close)
	c := inCluster{f, writer}
	c.setNodes(2)
	return c
}

// setNodes makes a cluster in which no two Nodes have neighbouring ranges, with some more ranges of pods.
func (c inCluster) setNodes(count int, more ...netip.Prefix) {
	ranges := facts.Ranges{Pods: more}
	for i := range count {
		high, low := byte(2*i>>8), byte(2*i)
		ranges.Pods = append(ranges.Pods, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, high, low, 0}), 24), netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfd, 0, high, low}), 64))
		ranges.Nodes = append(ranges.Nodes, netip.PrefixFrom(netip.AddrFrom4([4]byte{172, 16, high, low}), 32))
	}
	c.Expect(c.writer.SetRanges(&ranges)).To(Succeed())
}

// restart forgets all that the process has read.
func (c inCluster) restart() {
	c.host.Revisions = revisions.Open(c.host.Records.Dir)
	c.node = node.On(c.host)
}

// setsFor returns the sets of a node that starts with such a cluster.
func setsFor(t *testing.T, count int, more ...netip.Prefix) map[string]string {
	c := newInCluster(t)
	c.setNodes(count, more...)
	c.run("a")
	c.Expect(c.table.Sets).To(HaveLen(2))
	return c.table.Sets
}

func TestAChangeOfANodeEditsOnlyTheSets(t *testing.T) {
	c := newInCluster(t)
	c.run("a", "b")
	path := c.host.Records.Path(attachment("a").Key())
	record, _ := os.Stat(path)
	c.setNodes(3)

	c.run("c")
	rules, commits := maps.Clone(c.table.Rules), c.table.Commits
	preview, err := c.node.PreviewSync()
	c.Expect(preview, err).To(And(HaveField("Moved", HaveLen(3)), HaveField("Repaired", BeEmpty())))
	c.Expect(c.table.Sets).To(Equal(setsFor(t, 2)), "only a sync changes what running containers have")
	c.Expect(c.check("a")).To(Succeed())

	c.Expect(c.sync()).To(And(HaveField("Moved", preview.Moved), HaveField("Repaired", BeEmpty()), HaveField("Faults", BeEmpty())))
	c.Expect(c.table.Sets).To(Equal(setsFor(t, 3)))
	c.Expect(c.table.Rules).To(Equal(rules))
	c.Expect(c.table.Commits).To(Equal(commits + 1))
	c.Expect(os.Stat(path)).To(Satisfy(func(now os.FileInfo) bool { return os.SameFile(record, now) }))
	c.restart()
	c.Expect(c.check("a")).To(Succeed())
	c.Expect(c.sync()).To(And(HaveField("Moved", BeEmpty()), HaveField("Repaired", BeEmpty())))
}

func TestTheFirstContainerGetsTodaysRanges(t *testing.T) {
	c := newInCluster(t)
	c.run("a")
	c.node.Del(attachment("a"), "")
	c.setNodes(3)
	c.run("b")
	c.Expect(c.table.Sets).To(Equal(setsFor(t, 3)))
}

func TestSyncStoresTheRangesInForceAgain(t *testing.T) {
	for _, damage := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 9) }} {
		c := newInCluster(t)
		c.run("a")
		c.Expect(damage(filepath.Join(c.host.Records.Dir, "ranges", "in-force"))).To(Succeed())
		c.restart()
		c.Expect(c.check("a")).To(Succeed())
		c.Expect(c.sync()).To(And(HaveField("Moved", BeEmpty()), HaveField("Repaired", BeEmpty())))
		c.setNodes(3)
		c.restart()
		c.Expect(c.check("a")).To(Succeed())
	}
}

func TestARequestGoesWithTheNodeThatAllowedIt(t *testing.T) {
	c := newInCluster(t)
	c.writePolicy("allowRequests: {nonMasqueradeCIDRs: kubernetes-pods}")
	c.setNodes(2, serversRange)
	c.run("plain", "asking")
	r, err := c.host.Records.Load(attachment("asking").Key())
	c.Expect(err).NotTo(HaveOccurred())
	r.Container.Request.Keep = append(r.Container.Request.Keep, serversRange)
	c.Expect(c.host.Records.Update(r)).To(Succeed())
	c.sync()
	c.Expect(c.program(3)).NotTo(Equal(c.program(2)))

	c.setNodes(2)
	c.Expect(c.sync()).To(And(HaveField("Moved", ConsistOf(attachment("asking"))), HaveField("Warnings", ConsistOf(ContainSubstring("withdrawn")))))
	c.Expect(c.program(3)).To(Equal(c.program(2)))
}

func TestARepairJudgesFlowsByTheRangesOfTheirTime(t *testing.T) {
	c := newInCluster(t)
	c.run("a")
	older, fromGap := flow(v4(2), 1, nodeAddress), flow(v4(2), 2, v4(2))
	c.table.Contents, c.kernel.Flows = fake.Contents{}, []conntrack.Flow{older, fromGap}
	c.setNodes(3)
	c.sync()
	c.Expect(c.kernel.Flows).To(ConsistOf(older))

	c.table.Contents = fake.Contents{}
	c.setNodes(3, serversRange)
	c.sync()
	c.Expect(c.kernel.Flows).To(ConsistOf(older), "it was right when it began")
}

func TestOneSyncMendsAnyHistoryOfNodes(t *testing.T) {
	more := map[bool][]netip.Prefix{true: {serversRange}}
	sets := map[bool]map[string]string{true: setsFor(t, 2, serversRange), false: setsFor(t, 2)}
	for seed := range *seeds {
		c, exempt := newInCluster(t), false
		h := history{fixture: c.fixture, random: rand.New(rand.NewPCG(uint64(seed), 1))}
		c.run("a")
		story := []string{fmt.Sprint("seed ", seed)}
		for step := range uint16(20) {
			c.restart()
			switch h.random.IntN(7) {
			case 0, 1:
				exempt = !exempt
				c.setNodes(2, more[exempt]...)
				story = append(story, "change")
			case 2, 3:
				story = append(story, "sync"+h.withMishap(func() { _, _ = c.node.Sync(false) }))
			case 4:
				c.run(fmt.Sprint("c", step))
				story = append(story, "ADD")
			case 5:
				c.table.Contents = fake.Contents{}
				story = append(story, "flush")
			case 6:
				// Only while the kernel has what is in force: any other flow may be ended.
				if c.check("a") == nil {
					h.right = append(h.right, flow(v4(2), step, h.source(2, maps.Equal(c.table.Sets, sets[false]))))
					c.kernel.Flows, story = append(c.kernel.Flows, h.right[len(h.right)-1]), append(story, "flow")
				}
			}
		}
		c.Expect(c.sync().Faults).To(BeEmpty(), "%v", story)
		c.Expect(c.table.Sets).To(Equal(sets[exempt]), "%v", story)
		c.Expect(c.check("a")).To(Succeed(), "%v", story)
		c.Expect(c.kernel.Flows).To(ConsistOf(h.right), "%v", story)
	}
}

func heap() (allocated, kept uint64) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.TotalAlloc, stats.HeapAlloc
}

func TestAnADDDoesNotPayForTheNodes(t *testing.T) {
	allocatedAmong := func(count int) uint64 {
		c := newInCluster(t)
		c.writePolicy("{masquerade: true, nonMasqueradeCIDRs: kubernetes-pods, snat: {to: 192.0.2.9, destinations: kubernetes-nodes}}")
		c.setNodes(count)
		c.run("a")
		c.setNodes(count + 1)
		c.restart()
		before, _ := heap()
		c.run("b")
		after, _ := heap()
		return after - before
	}
	// Their file alone has 300 KiB.
	NewWithT(t).Expect(allocatedAmong(5000)).To(BeNumerically("<", allocatedAmong(2)+100<<10))
}

func TestFiftyChangesOfANodeKeepNoMoreThanFive(t *testing.T) {
	c := newInCluster(t)
	c.run("a")
	keptAfter := func(first, changes int) uint64 {
		for i := range changes {
			c.setNodes(first + i)
			c.Expect(c.sync().Moved).To(HaveLen(1))
		}
		_, kept := heap()
		return kept
	}
	// One version takes 1 MiB.
	few := keptAfter(4995, 5)
	c.Expect(keptAfter(5000, 50)).To(BeNumerically("<", few+5<<20))
	c.Expect(os.ReadDir(filepath.Join(c.host.Records.Dir, "ranges"))).To(HaveLen(1))
}
