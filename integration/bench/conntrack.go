package main

import (
	"fmt"
	"log"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ip-masq/integration/lab"
)

const manyFlows = 200000

// conntrackFigures holds DELs as multiples of a full listing.
type conntrackFigures struct{ beside, own, listingMS samples }

func (b *bench) measureConntrack(r *results) {
	log.Print("Filling conntrack.")
	r.conntrack = map[string]*conntrackFigures{}
	for _, backend := range backends {
		n, figures := b.newOurNode(variant{backend: backend, others: usual, ports: true}), &conntrackFigures{}
		busy := must(n.RunContainer("busy", n.network))
		check(n.Sysctl("netfilter/nf_conntrack_udp_timeout", "300"))
		delOf := func(c *lab.Container, left int) float64 {
			listing, before := listConntrack(n.Node)
			took := milliseconds(n.Plugin(c.Call("DEL", n.network)))
			if _, after := listConntrack(n.Node); before != manyFlows || after != left {
				check(fmt.Errorf("%s: the DEL of %s left %d of %d conntrack entries", backend, c.ID, after, before))
			}
			check(n.Plugin(c.Call("ADD", n.network)).Err())
			figures.listingMS = append(figures.listingMS, listing)
			return took / listing
		}
		for range 5 {
			check(busy.Do(func() error { return sendFlows(0, manyFlows) }))
			for range 3 {
				figures.beside = append(figures.beside, delOf(n.pod, manyFlows))
			}
			figures.own = append(figures.own, delOf(busy, 0))
		}
		r.conntrack[backend] = figures
		b.closeNodes()
	}
}

// listConntrack times a dump that decodes nothing. It counts the entries of UDP,
// and so not that of the bridge's own IGMP.
func listConntrack(node *lab.Node) (ms float64, flows int) {
	check(node.Host.Do(func() error {
		request := nl.NewNetlinkRequest(int(netlink.ConntrackTable)<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET})
		start := time.Now()
		err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
			// After the header come the original tuple's two addresses, and then its protocol.
			const protocolAt = 36
			if entry[protocolAt] == unix.IPPROTO_UDP {
				flows++
			}
			return true
		})
		ms = float64(time.Since(start)) / float64(time.Millisecond)
		return err
	}))
	return ms, flows
}
