package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

type results struct {
	rounds        int
	noop, version samples
	calls         map[variant]*timings
	peakKiB       map[string]float64
	tools         map[string]toolFigures
	flows         map[string]samples
	flowLog       map[string]flowLogFigures
	conntrack     map[string]*conntrackFigures
	repairs       map[variant]float64
	bursts        []*burst
}

func (r *results) ours(backend string, others int) *timings {
	return r.calls[variant{backend: backend, others: others, ports: true}]
}

func (r *results) peer(backend string, others int) *timings {
	return r.calls[variant{peer: true, backend: backend, others: others, ports: true}]
}

func (r *results) fasterPeer(others int, verb func(*timings) float64) float64 {
	return min(verb(r.peer(backends[0], others)), verb(r.peer(backends[1], others)))
}

func addTime(t *timings) float64 { return t.add.median() }

func delTime(t *timings) float64 { return t.del.median() }

// target is a figure with its limit on each back end; 0 for none.
type target struct {
	name    string
	measure func(backend string) float64
	limits  [2]float64
	atLeast bool
	// never is for a count that must be 0.
	never bool
}

func (r *results) targets() []target {
	ofUsual := func(v variant) func(string) float64 {
		return func(b string) float64 {
			v.backend, v.others, v.ports = b, usual, true
			return addTime(r.calls[v]) / addTime(r.ours(b, usual))
		}
	}
	beside := func(peer bool, b string) float64 {
		return addTime(r.calls[variant{peer: peer, backend: b, others: usual, ports: true, foreignRules: manyRules}])
	}
	repair := func(others int) func(string) float64 {
		return func(b string) float64 { return r.repairs[variant{backend: b, others: others, ports: true}] }
	}
	const kibPerMiB, msPerSecond = 1024, 1000
	return append([]target{
		{name: "ADD at 1,000 ÷ ADD at 1", limits: [2]float64{1.25}, measure: func(b string) float64 {
			return addTime(r.ours(b, crowded)) / addTime(r.ours(b, 1))
		}},
		{name: "ADD with 5,000 ranges in a file ÷ with 2", measure: ofUsual(variant{fileRanges: manyRanges}), limits: [2]float64{3, 3}},
		{name: "ADD with 5,000 ranges in the conflist ÷ with 2", measure: ofUsual(variant{conflistRanges: manyRanges}), limits: [2]float64{3, 3}},
		{name: "ADD at 110 beside 20,000 foreign rules ÷ peer beside them", limits: [2]float64{1. / 6, 2. / 5}, measure: func(b string) float64 {
			return beside(false, b) / min(beside(true, backends[0]), beside(true, backends[1]))
		}},
		{name: "The same ÷ peer without them", measure: func(b string) float64 { return beside(false, b) / r.fasterPeer(usual, addTime) }},
		{name: "New flows per second at 1,000 with 5,000 ranges ÷ one rule", limits: [2]float64{0.85, 0.6}, atLeast: true, measure: func(b string) float64 {
			var ratios samples
			for round, rate := range r.flows[b] {
				ratios = append(ratios, rate/r.flows[singleRule][round])
			}
			return ratios.median()
		}},
		{name: "DEL beside 200,000 conntrack entries of others ÷ listing them", limits: [2]float64{0.3, 0.3}, measure: func(b string) float64 { return r.conntrack[b].beside.median() }},
		{name: "DEL of a container that has 200,000 ÷ listing them", limits: [2]float64{2, 2}, measure: func(b string) float64 { return r.conntrack[b].own.median() }},
		{name: "`sync --watch` after a burst of flushes at 110, seconds", limits: [2]float64{1, 1}, measure: repair(usual)},
		{name: "The same at 1,000", limits: [2]float64{1, 1}, measure: repair(crowded)},
		{name: "Peak memory of ADD at 1,000, MiB", limits: [2]float64{15, 15}, measure: func(b string) float64 { return r.peakKiB[b] / kibPerMiB }},
		{name: "`list` at 1,000, seconds", limits: [2]float64{1, 1}, measure: func(b string) float64 { return r.tools[b].listMS / msPerSecond }},
		{name: "`sync` at 1,000 with nothing to do, seconds", limits: [2]float64{1, 1}, measure: func(b string) float64 { return r.tools[b].idleSyncMS / msPerSecond }},
		{name: "`sync` that moves 1,000, seconds", limits: [2]float64{1, 1}, measure: func(b string) float64 { return r.tools[b].movingSyncMS / msPerSecond }},
		{name: "`sync --watch` idle at 1,000, MiB", limits: [2]float64{20, 20}, measure: func(b string) float64 { return r.tools[b].watchKiB / kibPerMiB }},
	}, r.flowLogTargets()...)
}

// judge returns a target as the tables show it. A limit of 0 is no target,
// unless the thing counted must never happen.
func judge(value, limit float64, atLeast, never bool) (bound string, met bool) {
	switch {
	case limit == 0 && !never:
		return "none", true
	case atLeast:
		bound, met = fmt.Sprintf("≥ %.3g", limit), value >= limit
	case limit == 0:
		bound, met = "0", value == 0
	default:
		bound, met = fmt.Sprintf("≤ %.3g", limit), value <= limit
	}
	if !met {
		bound += ", **missed**"
	}
	return bound, met
}

func writeTargets(out *strings.Builder, targets []target) (missed int) {
	out.WriteString("| | nftables | target | iptables-nft | target |\n|---|--:|--:|--:|--:|\n")
	for _, t := range targets {
		out.WriteString("| " + t.name)
		for i, backend := range backends {
			value, limit := t.measure(backend), t.limits[i]
			bound, met := judge(value, limit, t.atLeast, t.never)
			if !met {
				missed++
			}
			fmt.Fprintf(out, " | %.3g | %s", value, bound)
		}
		out.WriteString(" |\n")
	}
	return missed
}

func (r *results) markdown() (text string, missed int) {
	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s, in %d rounds.\n\n", machine(), r.rounds)
	missed = r.writeShares(&out)
	out.WriteString("\n")
	missed += writeTargets(&out, r.targets())

	r.writeTimes(&out)
	fmt.Fprintf(&out, "\nA Go program that does nothing takes %.1f (%.1f), and our VERSION, which only starts and prints, %.1f (%.1f).\n"+
		"One MASQUERADE rule carries %.0f new flows per second, and listing 200,000 takes %.0f ms.\n",
		r.noop.median(), r.noop.p99(), r.version.median(), r.version.p99(), r.flows[singleRule].median(), r.conntrack[backends[0]].listingMS.median())

	missed += r.writeBursts(&out)
	return out.String(), missed
}

func (r *results) writeTimes(out *strings.Builder) {
	out.WriteString("\nMilliseconds, as median (p99), by the number of other containers:\n\n")
	out.WriteString("| | ADD, 1 | ADD, 110 | ADD, 1,000 | DEL, 1 | DEL, 110 | DEL, 1,000 |\n|---|--:|--:|--:|--:|--:|--:|\n")
	for _, s := range r.series() {
		var adds, dels string
		for _, t := range s.bySize {
			adds += fmt.Sprintf(" | %.1f (%.1f)", t.add.median(), t.add.p99())
			dels += fmt.Sprintf(" | %.1f (%.1f)", t.del.median(), t.del.p99())
		}
		out.WriteString("| " + s.name + adds + dels + " |\n")
	}
}

type series struct {
	name   string
	bySize []*timings
}

func (r *results) series() []series {
	var ours, peers []series
	for _, backend := range backends {
		own, peer := series{name: "ip-masq, " + backend}, series{name: "ipMasq adds, " + backend}
		for _, others := range sizes {
			own.bySize, peer.bySize = append(own.bySize, r.ours(backend, others)), append(peer.bySize, r.peer(backend, others))
		}
		ours, peers = append(ours, own), append(peers, peer)
	}
	return append(ours, peers...)
}

func machine() string {
	var uts unix.Utsname
	check(unix.Uname(&uts))
	release, _, _ := strings.Cut(unix.ByteSliceToString(uts.Release[:]), "-")
	info, _ := os.ReadFile("/proc/cpuinfo")
	_, model, _ := strings.Cut(string(info), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	return fmt.Sprintf("%d cores (%s), Linux %s, %s", runtime.NumCPU(), model, release, runtime.Version())
}

func replaceFigures(path, mark, figures string) error {
	begin, end := "<!-- "+mark+": begin -->\n", "<!-- "+mark+": end -->\n"
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, _, _ := strings.Cut(string(page), begin)
	_, after, found := strings.Cut(string(page), end)
	if !found {
		return fmt.Errorf("%s has no place marked for the figures", path)
	}
	return os.WriteFile(path, []byte(before+begin+figures+end+after), 0o644)
}
