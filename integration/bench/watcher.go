package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"ip-masq/integration/lab"
)

// watcherReport measures `sync --watch` at rest, on a gateway's sender with as many addresses as IPVS gives a large cluster's node.
func (b *bench) watcherReport() (text string, missed int) {
	log.Print("Measuring the idle watcher.")
	fleet := must(lab.NewFleet(lab.Port))
	defer func() { check(fleet.Close()) }()
	node := must(fleet.AddNode("10.1.1.2"))
	check(node.WriteFile(policyFile, gatewayPolicy))
	check(node.Sh(`ip link add services type bridge
		for i in $(seq 2000); do echo "address add 10.96.$((i / 250)).$((i % 250 + 1))/32 dev services"; done | ip -batch -`))
	must(node.RunContainer("pod", lab.NewNetwork(networkName, bridge(), lab.Nftables.Plugin("{}"))))
	watcher := must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))
	defer watcher.Kill()
	// A whole resyncInterval, so that one sync is in it.
	time.Sleep(25 * time.Second)
	before := processorTime(watcher.Pid())
	time.Sleep(time.Minute)
	percent := 100 * (processorTime(watcher.Pid()) - before).Minutes()

	bound, met := judge(percent, 1, false, false)
	if !met {
		missed++
	}
	return fmt.Sprintf("Measured on %s.\n\n| | Figure | Target |\n|---|--:|--:|\n| `sync --watch` idle beside 2,000 Service addresses, %% of a core | %.2g | %s |\n",
		machine(), percent, bound), missed
}

func processorTime(pid int) (total time.Duration) {
	for _, thread := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))) {
		nanoseconds, _, _ := strings.Cut(string(must(os.ReadFile(thread))), " ")
		total += must(time.ParseDuration(nanoseconds + "ns"))
	}
	return total
}
