// Command bench measures ip-masq beside bridge's ipMasq, in throwaway nodes,
// and writes the figures into docs/performance.md. It needs root.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"ip-masq/integration/lab"
)

func main() {
	rounds := flag.Int("rounds", 100, "samples of each ADD and DEL")
	write := flag.Bool("write", true, "update docs/performance.md and its chart")
	var only parts
	flag.BoolVar(&only.flowLog, "flow-log", false, "measure the flow log alone, and update nothing")
	flag.BoolVar(&only.cluster, "cluster", false, "measure a node of a large cluster alone, and update only its figures")
	flag.BoolVar(&only.gateways, "gateways", false, "measure gateways alone, and update only their figures")
	flag.BoolVar(&only.defaults, "defaults", false, "measure the cost of the defaults alone, and update only its figures")
	flag.BoolVar(&only.calls, "calls", false, "measure the kinds of ADD and DEL alone, and update nothing")
	flag.BoolVar(&only.pools, "pools", false, "measure pools alone, and update only their figures")
	flag.BoolVar(&only.watcher, "watcher", false, "measure the idle watcher alone, and update only its figure")
	flag.BoolVar(&only.podman, "podman", false, "measure podman's wrapper alone, and update only its figures")
	flag.BoolVar(&only.hosts, "hosts", false, "measure lookups of hosts alone, and update only their figures")
	flag.Parse()
	log.SetFlags(0)
	if err := run(*rounds, *write, only); err != nil {
		log.Fatal(err)
	}
}

// parts says which to measure. With none, it is all.
type parts struct{ hosts, calls, flowLog, cluster, gateways, pools, defaults, watcher, podman bool }

// failure carries an error out of set-up code, in which every step can fail.
type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func run(rounds int, write bool, only parts) (err error) {
	b := &bench{checkout: must(lab.Checkout())}
	defer func() {
		b.closeNodes()
		if r := recover(); r != nil {
			f, ok := r.(failure)
			if !ok {
				panic(r)
			}
			err = f.error
		}
	}()
	r := results{rounds: rounds}
	if only.flowLog {
		b.measureFlowLog(&r)
		return r.printFlowLog()
	}
	if only.calls {
		b.measureCalls(&r)
		return r.printCalls()
	}
	publish := func(mark, text string) {
		fmt.Print(text)
		if write {
			check(replaceFigures(filepath.Join(b.checkout, "docs", "performance.md"), mark, withoutTargets(text)))
		}
	}
	var text string
	var missed int
	all := only == parts{}
	if all {
		b.measureFlowLog(&r)
		b.measureCalls(&r)
		b.measureFlows(&r)
		b.measureConntrack(&r)
		b.measureBursts(&r)
		text, missed = r.markdown()
		if publish("make bench", text); write {
			check(os.WriteFile(filepath.Join(b.checkout, "docs", "performance.svg"), []byte(r.chart()), 0o644))
		}
	}
	for _, part := range []struct {
		name   string
		asked  bool
		report func() (text string, missed int)
	}{
		{"defaults", only.defaults, func() (string, int) { return b.defaultsReport(rounds) }},
		{"gateways", only.gateways, func() (string, int) { return b.gatewayReport(rounds) }},
		{"hosts", only.hosts, b.hostsReport},
		{"pools", only.pools, b.poolsReport},
		{"watcher", only.watcher, b.watcherReport},
		{"podman", only.podman, func() (string, int) { return b.podmanReport(rounds) }},
		// Last, since the fake API server's objects make this process large.
		{"cluster", only.cluster, b.clusterReport},
	} {
		if all || part.asked {
			text, missedHere := part.report()
			publish("make bench, "+part.name, text)
			missed += missedHere
		}
	}
	if missed > 0 {
		return fmt.Errorf("%d targets were missed", missed)
	}
	return nil
}
