package main

import (
	"fmt"
	"log"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/integration/lab"
)

type flowLogFigures struct{ loggedShare, perSecond, peakMiB float64 }

func (r *results) flowLogTargets() []target {
	return []target{
		{name: "Flow log at 1,000: thousands of lines a second", limits: [2]float64{5, 5}, atLeast: true, measure: func(b string) float64 { return r.flowLog[b].perSecond / 1000 }},
		{name: "Flow log: lines ÷ connections", limits: [2]float64{1, 1}, atLeast: true, measure: func(b string) float64 { return r.flowLog[b].loggedShare }},
		{name: "Flow log: peak memory of `sync --watch`, MiB", limits: [2]float64{30, 30}, measure: func(b string) float64 { return r.flowLog[b].peakMiB }},
	}
}

func (r *results) printFlowLog() error {
	var table strings.Builder
	missed := writeTargets(&table, r.flowLogTargets())
	fmt.Print(table.String())
	if missed > 0 {
		return fmt.Errorf("%d targets were missed", missed)
	}
	return nil
}

func (b *bench) measureFlowLog(r *results) {
	log.Print("Filling the flow log.")
	r.flowLog = map[string]flowLogFigures{}
	for _, backend := range backends {
		r.flowLog[backend] = fillFlowLog(b.newOurNode(variant{backend: backend, others: crowded}))
		b.closeNodes()
	}
}

// fillFlowLog counts only what the log has when the watcher has stopped, which
// it does at once. So a log that fell behind shows as lines that are missing.
func fillFlowLog(n ourNode) flowLogFigures {
	// A little above the target, since the pace can only slip.
	const perSecond, seconds = 5050, 20
	path := n.Dir + "/flows.jsonl"
	check(n.WriteFile(lab.PolicyDir+"/log.yaml", "flowLog: "+path))
	check(n.Tool("sync").Err())
	watcher := must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	for !strings.Contains(watcher.Output(), "keeping the flow log") && !watcher.Exited() {
		time.Sleep(10 * time.Millisecond)
	}
	elapsed := sendPaced(n.pod, perSecond*seconds, time.Second/perSecond)
	peak := peakMiB(watcher)
	check(watcher.Signal(syscall.SIGTERM))
	check(watcher.Wait().Err())

	var lines float64
	for _, part := range must(n.Glob(path + "*")) {
		lines += float64(strings.Count(must(n.ReadFile(part)), `"event":"flow"`))
	}
	return flowLogFigures{lines / (perSecond * seconds), lines / elapsed.Seconds(), peak}
}

func sendPaced(pod *lab.Container, flows int, interval time.Duration) time.Duration {
	start := time.Now()
	check(pod.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		for i := 0; i < flows && err == nil; i++ {
			time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
			err = unix.Sendto(fd, []byte{0}, 0, &unix.SockaddrInet4{Port: 20000 + i/250, Addr: [4]byte{203, 0, 113, byte(1 + i%250)}})
		}
		return err
	}))
	return time.Since(start)
}
