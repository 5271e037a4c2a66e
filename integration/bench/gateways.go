package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"ip-masq/integration/lab"
)

const gatewayPolicy = `gateways:
- name: fixed
  from: [10.1.0.0/16, ` + lab.NodeV4 + `]
  nodes: [{address: 10.2.1.2, to: 203.0.113.1}, {address: 10.2.2.2, to: 203.0.113.2}]
snat: [{gateway: fixed}]
`

// gatewayReport measures a sender with two gateways beside a node that has none.
func (b *bench) gatewayReport(rounds int) (text string, missed int) {
	log.Print("Measuring gateways.")
	fleet := must(lab.NewFleet(lab.Port))
	defer func() { check(fleet.Close()) }()
	gateways := map[string]*lab.Node{}
	for _, i := range []string{"1", "2"} {
		node := must(fleet.AddNode("10.2."+i+".2", "203.0.113."+i))
		check(node.WriteFile(policyFile, gatewayPolicy))
		check(node.Tool("sync").Err())
		gateways["203.0.113."+i] = node
	}
	podOn := func(address, policy string) (*lab.Node, *lab.Container) {
		node := must(fleet.AddNode(address))
		check(node.WriteFile(policyFile, policy))
		return node, must(node.RunContainer("pod", lab.NewNetwork(networkName, bridge(), lab.Nftables.Plugin("{}"))))
	}
	senderNode, sender := podOn("10.1.1.2", gatewayPolicy)
	_, plain := podOn("10.1.2.2", "{}")
	const server = "198.51.100.7"
	first := must(sender.SeenBy(server))
	if gateways[first] == nil || must(plain.SeenBy(server)) != "10.1.2.2" {
		check(fmt.Errorf("the connections to be measured leave as %s", first))
	}

	var throughput, flows, bareFlows samples
	for range 21 {
		const size = 256 << 20
		seconds := func(pod *lab.Container) float64 {
			start := time.Now()
			must(fleet.Server.Echo(pod.Host, server+":2222", size))
			return time.Since(start).Seconds()
		}
		throughput = append(throughput, seconds(plain)/seconds(sender))
		rate := func(pod *lab.Container, perSocket int) float64 {
			check(fleet.FlushConntrack())
			return flowsPerSecond(pod, perSocket)
		}
		flows = append(flows, rate(sender, 1)/rate(plain, 1))
		bareFlows = append(bareFlows, rate(sender, udpFlows)/rate(plain, udpFlows))
	}
	check(fleet.FlushConntrack())

	idlers := idleSenders(func(address string) *lab.Container {
		_, pod := podOn(address, gatewayPolicy)
		return pod
	}, first)
	var busy, idle, returns samples
	for i := range 6 {
		// The short outage ends just after the sender has given the gateway up.
		outage := []time.Duration{3 * time.Second, 8 * time.Second}[i%2]
		lost, back := interrupt(fleet, gateways[first], sender, server, first, outage)
		busy, returns = append(busy, lost.Seconds()), append(returns, back.Seconds())
	}
	for range 3 {
		idle = append(idle, interruptIdle(fleet, gateways[first], idlers).Seconds())
	}
	watcher := must(senderNode.Start(lab.Command{Args: []string{senderNode.Binary, "sync", "--watch"}}))
	time.Sleep(time.Second)
	var repairs samples
	for range 5 {
		start := time.Now()
		check(senderNode.Sh(`for d in /sys/class/net/cnimasq*; do ip link delete "${d##*/}"; done`))
		for seen := ""; gateways[seen] == nil && time.Since(start) < time.Minute; time.Sleep(5 * time.Millisecond) {
			seen, _ = sender.SeenAs(lab.Flow{To: server, Timeout: 50 * time.Millisecond})
		}
		repairs = append(repairs, time.Since(start).Seconds())
		time.Sleep(time.Second)
	}
	watcher.Kill()

	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s.\n\n| | Figure | Target |\n|---|--:|--:|\n", machine())
	for _, row := range []struct {
		name         string
		value, limit float64
		atLeast      bool
	}{
		{"Fail-over on a busy sender, worst of 6, seconds", slices.Max(busy), 3, false},
		{"Fail-over on an idle sender, worst of 3, seconds", slices.Max(idle), 3, false},
		{"Use again after an outage of 3 s or 8 s, worst of 6, seconds", slices.Max(returns), 2, false},
		{"Repair of deleted devices by `sync --watch`, worst of 5, seconds", slices.Max(repairs), 1, false},
		{"One TCP stream ÷ plain masquerade", throughput.median(), 0.7, true},
		{"New flows per second, each from a new socket ÷ plain masquerade", flows.median(), 0.55, true},
		{"The same from one socket, which leaves only the packet's way", bareFlows.median(), 0, true},
		{"ADD at 110 that uses an existing gateway ÷ the usual one", b.gatewayAdd(rounds), 1.5, false},
	} {
		bound, met := judge(row.value, row.limit, row.atLeast, false)
		if !met {
			missed++
		}
		fmt.Fprintf(&out, "| %s | %.3g | %s |\n", row.name, row.value, bound)
	}
	return out.String(), missed
}

// interrupt silences a gateway while a container opens 50 connections a second. It
// returns when the last of them to fail began, and how soon after its return the
// gateway carried one again.
func interrupt(fleet *lab.Fleet, gateway *lab.Node, pod *lab.Container, server, source string, outage time.Duration) (lost, back time.Duration) {
	var mutex sync.Mutex
	var lastFailure, firstAgain, restored time.Time
	var probes sync.WaitGroup
	keepOpening := func(until func() bool) {
		for tick := time.Tick(20 * time.Millisecond); !until(); <-tick {
			probes.Go(func() {
				began := time.Now()
				seen, err := pod.SeenAs(lab.Flow{To: server, Timeout: 300 * time.Millisecond})
				mutex.Lock()
				defer mutex.Unlock()
				if err != nil && began.After(lastFailure) {
					lastFailure = began
				}
				if seen == source && !restored.IsZero() && firstAgain.IsZero() {
					firstAgain = time.Now()
				}
			})
		}
	}
	after := func(d time.Duration) func() bool {
		end := time.Now().Add(d)
		return func() bool { return time.Now().After(end) }
	}
	// A wait of odd length keeps the trials out of step with the kernel's timers.
	keepOpening(after(time.Second + rand.N(time.Second)))
	restore := must(fleet.Silence(gateway))
	silenced := time.Now()
	keepOpening(after(outage))
	check(restore())
	mutex.Lock()
	restored = time.Now()
	mutex.Unlock()
	tooLong := after(20 * time.Second)
	keepOpening(func() bool {
		mutex.Lock()
		defer mutex.Unlock()
		return !firstAgain.IsZero() || tooLong()
	})
	probes.Wait()
	if lastFailure.IsZero() || firstAgain.IsZero() {
		check(errors.New("the gateway was never missed, or never used again"))
	}
	return lastFailure.Sub(silenced), firstAgain.Sub(restored)
}

// idler is a container that is alone on its node, and a server that it reaches by the gateway that is to fall silent.
type idler struct {
	pod    *lab.Container
	server string
}

// idleStep is the time between the turns of two idlers.
const idleStep = 250 * time.Millisecond

// idleSenders makes one for each step from 1 s to 4 s, since a sender that has tried once is idle no more.
func idleSenders(podOn func(address string) *lab.Container, source string) (idlers []idler) {
	for i := range 13 {
		pod := podOn(fmt.Sprintf("10.1.%d.2", 10+i))
		for host := 1; len(idlers) == i; host++ {
			if server := fmt.Sprint("198.51.100.", host); must(pod.SeenBy(server)) == source {
				idlers = append(idlers, idler{pod, server})
			}
		}
	}
	return idlers
}

// interruptIdle silences a gateway, and has each idler in turn send its one datagram. It
// returns the time from which all of them got an answer.
func interruptIdle(fleet *lab.Fleet, gateway *lab.Node, idlers []idler) (lost time.Duration) {
	time.Sleep(2*time.Second + rand.N(time.Second))
	restore := must(fleet.Silence(gateway))
	silenced, turns := time.Now(), make([]time.Duration, len(idlers))
	var probes sync.WaitGroup
	for i, one := range idlers {
		turn := time.Second + time.Duration(i)*idleStep
		time.Sleep(time.Until(silenced.Add(turn)))
		probes.Go(func() {
			if _, err := one.pod.SeenAs(lab.Flow{Protocol: lab.UDP, To: one.server, Timeout: idleStep}); err != nil {
				turns[i] = turn + idleStep
			}
		})
	}
	probes.Wait()
	check(restore())
	if slices.Max(turns) == 0 {
		check(errors.New("no idle sender ever missed the gateway"))
	}
	return slices.Max(turns)
}

// gatewayAdd times both kinds of ADD in turn. The other containers keep the tunnels in place.
func (b *bench) gatewayAdd(rounds int) float64 {
	defer b.closeNodes()
	nodes := []ourNode{b.newOurNode(variant{backend: lab.Nftables.Name, others: usual}), b.newOurNode(variant{backend: lab.Nftables.Name, others: usual, gateways: true})}
	adds := make([]samples, len(nodes))
	for range rounds {
		for i, n := range nodes {
			check(n.Plugin(n.pod.Call("DEL", n.network)).Err())
			if i == 1 {
				// A new container's veth has no kill switch yet.
				must(n.Run("tc", "qdisc", "delete", "dev", n.pod.Result.Interfaces[1].Name, "clsact"))
			}
			settle()
			adds[i] = append(adds[i], milliseconds(n.Plugin(n.pod.Call("ADD", n.network))))
		}
	}
	log.Printf("ADD takes %.2f ms, and with a gateway %.2f.", adds[0].median(), adds[1].median())
	return adds[1].median() / adds[0].median()
}
