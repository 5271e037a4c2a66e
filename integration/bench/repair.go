package main

import (
	"errors"
	"math/rand/v2"
	"time"

	"ip-masq/integration/lab"
)

// repairAfterFlushes returns the seconds from the last flush of a burst to the
// first connection that is masqueraded again: the worst of several bursts.
func repairAfterFlushes(n ourNode) (worst float64) {
	const bursts, flushes, patience = 3, 10, 20 * time.Second
	check(n.Plugin(n.pod.Call("ADD", n.network)).Err())
	watcher := must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	defer watcher.Kill()
	pauses := rand.New(rand.NewPCG(1, 1))
	for range bursts {
		time.Sleep(2 * time.Second)
		var last time.Time
		for range flushes {
			time.Sleep(time.Duration(pauses.IntN(300)) * time.Millisecond)
			check(n.Sh("nft flush ruleset"))
			last = time.Now()
		}
		for must(n.pod.SeenBy(unlisted)) != lab.NodeV4 {
			if time.Sleep(10 * time.Millisecond); time.Since(last) > patience {
				check(errors.New("sync --watch did not put the rules back"))
			}
		}
		worst = max(worst, time.Since(last).Seconds())
	}
	return worst
}
