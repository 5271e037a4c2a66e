package main

import (
	"fmt"
	"log"
	"path/filepath"
	"strings"
	"time"

	"ip-masq/integration/lab"
)

// previousRelease is the one whose ADD the defaults are held against.
const previousRelease = "0.2.0"

// safeDefaults is what today's `install` writes into our entry, with the guard on.
const safeDefaults = `{"masquerade": "auto", "guardAddresses": true}`

// defaultsReport measures what the safe defaults cost.
func (b *bench) defaultsReport(rounds int) (text string, missed int) {
	defer b.closeNodes()
	log.Print("Measuring the defaults.")
	released, current := map[string]*timings{}, map[string]*timings{}
	nodes := map[string]ourNode{}
	var steps []func()
	for _, backend := range backends {
		timed := func(v variant, into map[string]*timings) ourNode {
			v.backend, v.others, v.ports = backend, usual, true
			n := b.newOurNode(v)
			check(n.Plugin(n.pod.Call("DEL", n.network)).Err())
			into[backend] = &timings{}
			steps = append(steps, b.step(n, usualAdd, into[backend]))
			return n
		}
		timed(variant{release: previousRelease}, released)
		nodes[backend] = timed(variant{settings: safeDefaults}, current)
	}
	takeTurns(rounds, steps)
	streams := b.streamRatios(nodes)

	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s, in %d rounds.\n\n", machine(), rounds)
	missed = writeTargets(&out, []target{
		{name: "The usual ADD at 110, ms", measure: func(b string) float64 { return addTime(current[b]) }},
		{name: "The same ÷ that of " + previousRelease, limits: [2]float64{1.1, 1.1}, measure: func(b string) float64 {
			return addTime(current[b]) / addTime(released[b])
		}},
		{name: "One TCP stream ÷ one MASQUERADE rule", limits: [2]float64{0.95, 0.95}, atLeast: true, measure: func(b string) float64 {
			return streams[b].median()
		}},
	})
	return out.String(), missed
}

// useRelease has a node run an earlier release's binary.
func useRelease(node *lab.Node, release string) {
	dir := must(lab.ReleaseDir(release))
	node.Binary, node.CNIPath[0] = filepath.Join(dir, "ip-masq"), dir
}

// streamRatios returns each node's throughput, as a share of that of a node with
// one MASQUERADE rule in the same round.
func (b *bench) streamRatios(nodes map[string]ourNode) map[string]samples {
	const rounds, size = 31, 256 << 20
	plain := ourNode{Node: b.newNode()}
	plain.pod = must(plain.RunContainer("pod", lab.NewNetwork(networkName, bridge())))
	check(plain.Sh("iptables -t nat -A POSTROUTING -j MASQUERADE --random-fully"))

	stream := func(n ourNode, seconds *samples) func() {
		n.pod.ListenNowhere()
		return func() {
			start := time.Now()
			source := must(n.Outside.Echo(n.pod.Host, unlisted+":2222", size))
			*seconds = append(*seconds, time.Since(start).Seconds())
			if source.String() != lab.NodeV4 {
				check(fmt.Errorf("the stream to be measured leaves as %s", source))
			}
		}
	}
	var plainSeconds samples
	steps, seconds := []func(){stream(plain, &plainSeconds)}, map[string]*samples{}
	for _, backend := range backends {
		n := nodes[backend]
		check(n.Plugin(n.pod.Call("ADD", n.network)).Err())
		seconds[backend] = &samples{}
		steps = append(steps, stream(n, seconds[backend]))
	}
	takeTurns(rounds, steps)

	ratios := map[string]samples{}
	for backend, ours := range seconds {
		for round, took := range *ours {
			ratios[backend] = append(ratios[backend], plainSeconds[round]/took)
		}
	}
	return ratios
}
