package main

import (
	"fmt"
	"log"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"ip-masq/integration/lab"
)

const (
	resolver    = "10.50.0.53"
	hostsPolicy = `snat: [{to: 192.0.2.9, hosts: ["*.api.partner.example"]}]`
	// noHostsPolicy is the nearest to that.
	noHostsPolicy = `snat: [{to: 192.0.2.9, destinations: [100.64.0.0/10]}]`
)

// asker is a node with a watcher, and a container's socket to a resolver whose every answer is a new address.
type asker struct {
	*lab.Node
	watcher *lab.Process
	conn    net.Conn
	query   []byte
}

// newAsker with no policy has no ip-masq either.
func newAsker(policy string) *asker {
	a := &asker{Node: must(lab.NewNode(lab.IptablesNFT)), query: must(lab.Question{Name: "eu.api.partner.example"}.Message())}
	check(a.Outside.ServeZone(&lab.Zone{}, resolver))
	check(a.UseResolver(resolver))
	network := lab.NewNetwork(networkName, bridge(), lab.Nftables.Plugin("{}"))
	if policy == "" {
		network = network.Without("ip-masq")
		check(a.NFT("table ip nat { chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }; }"))
	} else {
		check(a.WriteFile(policyFile, policy))
	}
	pod := must(a.RunContainer("pod", network))
	if policy != "" {
		a.watcher = must(a.Start(lab.Command{Args: []string{a.Binary, "sync", "--watch"}}))
		for !strings.Contains(a.Tool("metrics").Stdout, "ip_masq_hosts_watcher_up 1") && policy == hostsPolicy && !a.watcher.Exited() {
			time.Sleep(10 * time.Millisecond)
		}
	}
	check(pod.Do(func() (err error) {
		a.conn, err = net.Dial(lab.UDP, resolver+":53")
		return err
	}))
	check(a.conn.(*net.UDPConn).SetReadBuffer(4 << 20))
	return a
}

// lookUp returns microseconds.
func (a *asker) lookUp() float64 {
	reply, start := make([]byte, 512), time.Now()
	check(a.conn.SetDeadline(start.Add(10 * time.Second)))
	must(a.conn.Write(a.query))
	must(a.conn.Read(reply))
	return float64(time.Since(start)) / float64(time.Microsecond)
}

// flood asks at a fixed pace whatever the replies do, and returns how many a second were answered
// by the time that the last was sent, and what share in the end.
func (a *asker) flood(perSecond, seconds int) (pace, share float64) {
	var answered atomic.Int64
	total, start, done := perSecond*seconds, time.Now(), make(chan struct{})
	check(a.conn.SetDeadline(start.Add(time.Duration(seconds+3) * time.Second)))
	go func() {
		defer close(done)
		for reply := make([]byte, 512); answered.Load() < int64(total); answered.Add(1) {
			if _, err := a.conn.Read(reply); err != nil {
				return
			}
		}
	}()
	for i := range total {
		time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / time.Duration(perSecond))))
		must(a.conn.Write(a.query))
	}
	pace = float64(answered.Load()) / time.Since(start).Seconds()
	<-done
	return pace, float64(answered.Load()) / float64(total)
}

// stall stops the watcher, and returns the time until a name that is not listed is answered again.
func (a *asker) stall() time.Duration {
	query, reply := must(lab.Question{Name: "other.example"}.Message()), make([]byte, 512)
	check(a.watcher.Pause())
	start := time.Now()
	for time.Since(start) < 10*time.Second {
		check(a.conn.SetDeadline(time.Now().Add(20 * time.Millisecond)))
		must(a.conn.Write(query))
		if _, err := a.conn.Read(reply); err == nil {
			break
		}
	}
	return time.Since(start)
}

// hostsReport measures the worst case: each lookup teaches an address, and in the flood each also makes room for it.
func (b *bench) hostsReport() (text string, missed int) {
	log.Print("Measuring lookups of hosts.")
	askers := []*asker{newAsker(""), newAsker(noHostsPolicy), newAsker(hostsPolicy)}
	times := make([]samples, len(askers))
	for _, a := range askers {
		defer func() { check(a.Close()) }()
	}
	time.Sleep(2 * time.Second) // for the watchers' first syncs
	for round := range 3000 {
		for turn := range askers {
			i := (round + turn) % len(askers)
			times[i] = append(times[i], askers[i].lookUp())
		}
	}
	without, noHosts, held := times[0].median(), times[1].median(), times[2].median()
	dnsRules := strings.Count(must(askers[1].Rules()), "port 53")
	// A little above the target, since the pace can only slip.
	const perSecond, seconds = 5050, 20
	before := processorTime(askers[2].watcher.Pid())
	pace, share := askers[2].flood(perSecond, seconds)
	cost := (processorTime(askers[2].watcher.Pid()) - before).Seconds() / (share * perSecond * seconds)
	peak, stall := peakMiB(askers[2].watcher), askers[2].stall()

	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s.\n\n| | Figure | target |\n|---|--:|--:|\n", machine())
	row := func(name string, value, limit float64, atLeast, never bool) {
		bound, met := judge(value, limit, atLeast, never)
		if !met {
			missed++
		}
		fmt.Fprintf(&out, "| %s | %.3g | %s |\n", name, value, bound)
	}
	row("A lookup without ip-masq, median, ms", without/1000, 0, false, false)
	row("Added to a held lookup, median, ms", (held-without)/1000, 0.5, false, false)
	row("Thousands of held lookups a second", pace/1000, 5, true, false)
	row("Share of those that were answered", share, 1, true, false)
	row("Processor time of `sync --watch` for each, ms", cost*1000, 0, false, false)
	row("Peak memory of `sync --watch`, MiB", peak, 40, false, false)
	row("Other names unanswered once the watcher hangs, s", stall.Seconds(), 3, false, false)
	row("A lookup under a policy with no `hosts` ÷ without ip-masq", noHosts/without, 1.1, false, false)
	row("Rules for DNS under such a policy", float64(dnsRules), 0, false, true)
	return out.String(), missed
}
