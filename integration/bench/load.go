package main

import (
	"fmt"
	"log"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/integration/lab"
)

const (
	singleRule = "one MASQUERADE rule"
	// unlisted lies between two exempt ranges.
	unlisted = "100.64.0.129"
)

// measureFlows counts new UDP flows from the oldest container, to destinations
// that lie between the exempt ranges and so take the longest way.
func (b *bench) measureFlows(r *results) {
	defer b.closeNodes()
	log.Print("Counting new flows.")
	plain := ourNode{Node: b.newNode()}
	plain.pod = must(plain.RunContainer("pod", lab.NewNetwork(networkName, bridge())))
	check(plain.Sh("iptables -t nat -A POSTROUTING -j MASQUERADE --random-fully"))
	nodes := map[string]ourNode{singleRule: plain}
	for _, backend := range backends {
		nodes[backend] = b.newOurNode(variant{backend: backend, others: crowded, fileRanges: manyRanges})
	}
	r.flows = map[string]samples{}
	for range 61 {
		for name, n := range nodes {
			if seen := must(n.pod.SeenBy(unlisted)); seen != lab.NodeV4 {
				check(fmt.Errorf("%s: the flows to be counted leave as %s", name, seen))
			}
			check(n.Sh("conntrack -F 2>/dev/null"))
			r.flows[name] = append(r.flows[name], flowsPerSecond(n.pod, udpFlows))
		}
	}
}

// udpFlows is the number of flows in one sample.
const udpFlows = 4 * manyRanges

// flowsPerSecond sends perSocket flows from each socket. It relies on a veth
// carrying each packet through the node before sendto returns.
func flowsPerSecond(pod *lab.Container, perSocket int) float64 {
	var elapsed time.Duration
	check(pod.Do(func() error {
		start := time.Now()
		for first := 0; first < udpFlows; first += perSocket {
			if err := sendFlows(first, first+perSocket); err != nil {
				return err
			}
		}
		elapsed = time.Since(start)
		return nil
	}))
	return udpFlows / elapsed.Seconds()
}

func sendFlows(first, end int) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	for i := first; i < end; i++ {
		at := i % manyRanges
		to := unix.SockaddrInet4{Port: 20000 + i/manyRanges, Addr: [4]byte{100, byte(64 + at/256), byte(at), 129}}
		if err := unix.Sendto(fd, []byte{0}, 0, &to); err != nil {
			return err
		}
	}
	return nil
}

// burst is one chain of plugins, and how its starts went in each round.
type burst struct {
	name    string
	plugins []lab.Config
	// limit is for its time over that of bridge alone; 0 for none.
	limit   float64
	seconds samples
	failed  atomic.Int32
}

func (b *bench) measureBursts(r *results) {
	log.Print("Starting bursts.")
	r.bursts = []*burst{
		{name: "bridge alone", plugins: []lab.Config{bridge()}},
		{name: "bridge and ip-masq, nftables", plugins: []lab.Config{bridge(), lab.Nftables.Plugin("{}")}, limit: 1.35},
		{name: "bridge and ip-masq, iptables-nft", plugins: []lab.Config{bridge(), lab.NFT.Plugin("{}")}},
		{name: "bridge's ipMasq, nftables", plugins: []lab.Config{masqueradingBridge(lab.Nftables.Name)}},
		{name: "bridge's ipMasq, iptables-nft", plugins: []lab.Config{masqueradingBridge(lab.NFT.Name)}},
	}
	var steps []func()
	for _, subject := range r.bursts {
		steps = append(steps, func() { b.startAtOnce(subject) })
	}
	takeTurns(7, steps)
}

// startAtOnce starts 100 real containers on an empty node.
func (b *bench) startAtOnce(subject *burst) {
	node, network := b.newNode(), lab.NewNetwork(networkName, subject.plugins...)
	check(node.WriteFile(policyFile, policyWith(2)))
	pods := make([]*lab.Container, 100)
	for i := range pods {
		pods[i] = must(node.NewContainer(otherID(i)))
	}
	var starts sync.WaitGroup
	start := time.Now()
	for _, pod := range pods {
		starts.Go(func() {
			if pod.Add(network) != nil {
				subject.failed.Add(1)
			}
		})
	}
	starts.Wait()
	subject.seconds = append(subject.seconds, time.Since(start).Seconds())
	b.closeNodes()
	time.Sleep(2 * time.Second) // for the kernel to free 100 namespaces
}

func (r *results) writeBursts(out *strings.Builder) (missed int) {
	out.WriteString("\n| 100 starts at once | Seconds | Failed | ÷ bridge alone | Target |\n|---|--:|--:|--:|--:|\n")
	for _, b := range r.bursts {
		ratio := b.seconds.median() / r.bursts[0].seconds.median()
		bound, met := judge(ratio, b.limit, false, false)
		if !met {
			missed++
		}
		fmt.Fprintf(out, "| %s | %.2f | %d | %.2f | %s |\n", b.name, b.seconds.median(), b.failed.Load(), ratio, bound)
	}
	return missed
}
