package main

import (
	"fmt"
	"strings"
)

// share is a call's time over the peer's median. Its limits are for each back
// end at 110 and at 1,000 containers; 0 for none.
type share struct {
	name       string
	kind       kind
	ours, peer func(*timings) float64
	limits     [2][2]float64
}

func shares() []share {
	slowAdd := func(t *timings) float64 { return t.add.p99() }
	return []share{
		{"The usual ADD", usualAdd, addTime, addTime, [2][2]float64{{0.23, 0.07}, {0.4, 0.125}}},
		{"The first with its policy", firstWithPolicy, addTime, addTime, [2][2]float64{{0.27, 0.1}, {0.6, 0.25}}},
		{"With a host port", withHostPort, addTime, addTime, [2][2]float64{{0.27, 0.1}, {0.5, 0.2}}},
		{"Through the wrapper", throughWrapper, addTime, addTime, [2][2]float64{{0.33, 0.12}, {0.6, 0.25}}},
		{"p99 of the usual ADD", usualAdd, slowAdd, addTime, [2][2]float64{{0.5, 0.25}, {0.7, 0.4}}},
		{"The slowest that finds nothing dead", slowest, addTime, addTime, [2][2]float64{{0.4, 0.25}}},
		{name: "A boot's first, which sweeps", kind: sweeping, ours: addTime, peer: addTime},
		{"DEL", usualAdd, delTime, delTime, [2][2]float64{{0.25, 0.21}, {0.38, 0.35}}},
	}
}

func (r *results) writeShares(out *strings.Builder) (missed int) {
	out.WriteString("| Share of the peer's time (ms) | nftables, 110 | target | nftables, 1,000 | target | iptables-nft, 110 | target | iptables-nft, 1,000 | target |\n")
	out.WriteString("|---" + strings.Repeat("|--:", 8) + "|\n")
	for _, s := range shares() {
		out.WriteString("| " + s.name)
		for i, backend := range backends {
			for j, others := range []int{usual, crowded} {
				ms := s.ours(r.calls[variant{backend: backend, others: others, ports: true, kind: s.kind}])
				value := ms / r.fasterPeer(others, s.peer)
				bound, met := judge(value, s.limits[i][j], false, false)
				if !met {
					missed++
				}
				fmt.Fprintf(out, " | %.3g (%.1f) | %s", value, ms, bound)
			}
		}
		out.WriteString(" |\n")
	}
	return missed
}

func (r *results) printCalls() error {
	var out strings.Builder
	missed := r.writeShares(&out)
	r.writeTimes(&out)
	if fmt.Print(out.String()); missed > 0 {
		return fmt.Errorf("%d targets were missed", missed)
	}
	return nil
}
