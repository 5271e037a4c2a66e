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
	onlyFlowLog := flag.Bool("flow-log", false, "measure the flow log alone, and update nothing")
	onlyCluster := flag.Bool("cluster", false, "measure a node of a large cluster alone, and update only its figures")
	onlyGateways := flag.Bool("gateways", false, "measure gateways alone, and update only their figures")
	onlyCalls := flag.Bool("calls", false, "measure the kinds of ADD and DEL alone, and update nothing")
	flag.Parse()
	log.SetFlags(0)
	if err := run(*rounds, *write, *onlyCalls, *onlyFlowLog, *onlyCluster, *onlyGateways); err != nil {
		log.Fatal(err)
	}
}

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

func run(rounds int, write, onlyCalls, onlyFlowLog, onlyCluster, onlyGateways bool) (err error) {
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
	if onlyFlowLog {
		b.measureFlowLog(&r)
		return r.printFlowLog()
	}
	if onlyCalls {
		b.measureCalls(&r)
		return r.printCalls()
	}
	publish := func(mark, text string) {
		fmt.Print(text)
		if write {
			check(replaceFigures(filepath.Join(b.checkout, "docs", "performance.md"), mark, text))
		}
	}
	var text string
	var missed int
	if !onlyCluster && !onlyGateways {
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
	if !onlyCluster {
		text, missedHere := b.gatewayReport(rounds)
		publish("make bench, gateways", text)
		missed += missedHere
	}
	// Last, since the fake API server's objects make this process large.
	if !onlyGateways {
		text, missedHere := b.clusterReport()
		publish("make bench, cluster", text)
		missed += missedHere
	}
	if missed > 0 {
		return fmt.Errorf("%d targets were missed", missed)
	}
	return nil
}
