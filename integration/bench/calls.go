package main

import (
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"ip-masq/integration/lab"
)

// variant is one node whose ADD and DEL are timed.
type variant struct {
	peer                       bool
	backend                    string
	others                     int
	fileRanges, conflistRanges int
	foreignRules               int
	gateways                   bool
	// ports gives each of the others a host port.
	ports bool
	kind  kind
	// release names an earlier one to run, and settings is more for our entry.
	release, settings string
}

// withKind returns the same node's variant for another kind of ADD.
func (v variant) withKind(k kind) variant {
	v.kind = k
	return v
}

// samples holds one figure for each round.
type samples []float64

func (s samples) at(fraction float64) float64 {
	return slices.Sorted(slices.Values(s))[int(fraction*float64(len(s)-1)+0.5)]
}

func (s samples) median() float64 { return s.at(0.5) }

func (s samples) p99() float64 { return s.at(0.99) }

type timings struct{ add, del samples }

func milliseconds(r lab.Result) float64 {
	check(r.Err())
	return float64(r.Elapsed) / float64(time.Millisecond)
}

const usual, crowded = 110, 1000

var (
	backends = []string{lab.Nftables.Name, lab.NFT.Name}
	sizes    = []int{1, usual, crowded}
)

// measureCalls times every variant once in each round, in a shuffled order, so
// that whatever disturbs the machine disturbs them all.
func (b *bench) measureCalls(r *results) {
	b.checkPortRules()
	defer b.closeNodes()
	r.calls, r.peakKiB, r.tools = map[variant]*timings{}, map[string]float64{}, map[string]toolFigures{}
	idle := b.newNode()
	steps := []func(){func() {
		r.noop = append(r.noop, milliseconds(idle.Exec(lab.Command{Args: []string{b.program("noop")}})))
	}, func() {
		r.version = append(r.version, milliseconds(idle.Plugin(lab.Call{Verb: "VERSION"})))
	}}
	r.repairs = map[variant]float64{}
	plain := map[variant]ourNode{}
	timed := func(n ourNode, v variant) func() {
		r.calls[v] = &timings{}
		return b.step(n, v.kind, r.calls[v])
	}
	fill := func(v variant) ourNode {
		n := b.newOurNode(v)
		check(n.Plugin(n.pod.Call("DEL", n.network)).Err())
		steps = append(steps, timed(n, v))
		return n
	}
	for _, backend := range backends {
		log.Printf("Filling the %s nodes.", backend)
		fill(variant{backend: backend, others: usual, ports: true, fileRanges: manyRanges})
		fill(variant{backend: backend, others: usual, ports: true, conflistRanges: manyRanges})
		fill(variant{backend: backend, others: usual, ports: true, foreignRules: manyRules})
		steps = append(steps, everyFifth(b.peerStep(variant{peer: true, backend: backend, others: usual, ports: true, foreignRules: manyRules}, r)))
		for _, others := range sizes {
			v := variant{backend: backend, others: others, ports: true}
			n := fill(v)
			steps = append(steps, b.peerStep(variant{peer: true, backend: backend, others: others, ports: true}, r))
			if others >= usual {
				plain[v], steps = n, append(steps, timed(n, v.withKind(firstWithPolicy)), timed(n, v.withKind(withHostPort)))
				fill(v.withKind(throughWrapper))
			}
		}
	}

	log.Printf("Timing %d rounds.", r.rounds)
	takeTurns(r.rounds, steps)
	// These are slow, and so get fewer rounds.
	steps = nil
	for v, n := range plain {
		steps = append(steps, timed(n, v.withKind(slowest)), timed(n, v.withKind(sweeping)))
	}
	takeTurns(max(1, r.rounds/5), steps)
	for v, n := range plain {
		if v.others == crowded {
			r.peakKiB[v.backend], r.tools[v.backend] = b.peakOfAdd(n), measureTools(n)
		}
		r.repairs[v] = repairAfterFlushes(n)
		log.Printf("At %d on %s, a burst of flushes is repaired in %.2f s.", v.others, v.backend, r.repairs[v])
	}
}

func takeTurns(rounds int, steps []func()) {
	order := rand.New(rand.NewPCG(1, 1))
	for range rounds {
		for _, i := range order.Perm(len(steps)) {
			settle()
			steps[i]()
		}
	}
}

// settle lets the kernel free the last step's links and rules.
func settle() { time.Sleep(20 * time.Millisecond) }

// everyFifth thins out a step that would take most of the run.
func everyFifth(step func()) func() {
	calls := 0
	return func() {
		if calls++; calls%5 == 1 {
			step()
		}
	}
}

// peerStep samples what ipMasq adds: the real bridge with it, less without it.
func (b *bench) peerStep(v variant, r *results) func() {
	node, t := b.newNodeBeside(v.foreignRules), &timings{}
	r.calls[v] = t
	fillAsBridge(node, v.backend, v.others)
	fillAsPortmap(node, v.others)
	return b.addedTo(node, bridgeCall{b.program("plugins/bridge"), masqueradingBridge(v.backend)}, t)
}

// peakOfAdd returns the most memory that any of several usual ADDs took.
func (b *bench) peakOfAdd(n ourNode) float64 {
	// This takes the sweep, if one is due.
	check(n.Plugin(n.pod.Call("ADD", n.network)).Err())
	var peak float64
	for range 5 {
		check(n.Plugin(n.pod.Call("DEL", n.network)).Err())
		add := n.Command(n.pod.Call("ADD", n.network))
		add.Args = append([]string{b.program("peak")}, add.Args...)
		result := n.Exec(add)
		check(result.Err())
		peak = max(peak, must(strconv.ParseFloat(result.Stdout, 64)))
	}
	return peak
}

type toolFigures struct{ listMS, idleSyncMS, movingSyncMS, watchKiB float64 }

func measureTools(n ourNode) toolFigures {
	var list, idle, moving samples
	for i := range 5 {
		list = append(list, milliseconds(n.Tool("list")))
		idle = append(idle, milliseconds(n.Tool("sync")))
		check(n.WriteFile(policyFile, policyWith(3+i)))
		moving = append(moving, milliseconds(n.Tool("sync")))
	}
	watcher := must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	defer watcher.Kill()
	time.Sleep(5 * time.Second)
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/"+strconv.Itoa(watcher.Pid())+"/status"))), "VmRSS:")
	return toolFigures{list.median(), idle.median(), moving.median(), must(strconv.ParseFloat(strings.Fields(rest)[0], 64))}
}
