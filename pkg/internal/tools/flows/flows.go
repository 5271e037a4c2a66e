// Package flows joins conntrack's entries with the records, to say which
// container is behind each connection.
package flows

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Flow is a connection that a container opened. Ports are 0 where the protocol
// has none.
type Flow struct {
	names.Attachment
	config.Identity
	Protocol string `json:"protocol"`
	// Source and Destination are as the container sent them.
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	// The far end is TranslatedDestination, and it sees TranslatedSource.
	TranslatedSource      netip.AddrPort `json:"translatedSource"`
	TranslatedDestination netip.AddrPort `json:"translatedDestination"`
	// Verdict is what happened, by whoever's rule. So it is never Yield.
	Verdict policy.Verdict `json:"verdict"`
}

// Each passes every tracked connection of a container to visit.
func Each(n *inventory.Snapshot, visit func(Flow)) error {
	owners := map[netip.Addr]*owner{}
	for addr, r := range n.Owners() {
		owners[addr] = newOwner(n, r)
	}
	return conntrack.Each(func(entry conntrack.Flow) {
		if o := owners[entry.Original.Source.Addr()]; o != nil {
			visit(o.flow(entry))
		}
	})
}

// Follow passes each new connection of a container to visit, until ctx ends.
// It calls ready once it listens, and lost whenever the kernel dropped events.
func Follow(ctx context.Context, n *inventory.Snapshot, ready func(), visit func(Flow), lost func()) error {
	if events, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_events"); strings.TrimSpace(string(events)) == "0" {
		return errors.New("the kernel sends no conntrack events; run: sysctl -w net.netfilter.nf_conntrack_events=1")
	}
	owners := recentOwners{node: n, emptied: time.Now(), byAddress: map[netip.Addr]*owner{}}
	return conntrack.Follow(ctx, ready, func(entry conntrack.Flow) {
		if o := owners.find(entry.Original.Source.Addr(), time.Now()); o != nil {
			visit(o.flow(entry))
		}
	}, lost)
}

// owner is what a flow needs of a record.
type owner struct {
	names    names.Attachment
	key      names.Key
	identity config.Identity
	snat     []policy.SNAT
	read     time.Time
}

func newOwner(n *inventory.Snapshot, r *records.Record) *owner {
	p, _ := n.PolicyOf(r) // if it is lost, snat merely shows as masquerade
	return &owner{names: r.Attachment, key: r.Key(), identity: inventory.IdentityOf(r), snat: p.SNAT}
}

func (o *owner) flow(entry conntrack.Flow) Flow {
	return Flow{
		Attachment: o.names, Identity: o.identity, Protocol: protocolName(entry.Protocol),
		Source: entry.Original.Source, Destination: entry.Original.Destination,
		TranslatedSource: entry.Reply.Destination, TranslatedDestination: entry.Reply.Source,
		Verdict: o.verdict(entry),
	}
}

func (o *owner) verdict(entry conntrack.Flow) policy.Verdict {
	own, seen, far := entry.Original.Source.Addr(), entry.Reply.Destination.Addr(), entry.Reply.Source
	if seen == own {
		return policy.Keep
	}
	// That it was translated is known, so only the snat entries need asking.
	translateAll := policy.Policy{Masquerade: true, MasqLinkLocal: true, MasqLinkLocalIPv6: true, EnableIPv6: true, SNAT: o.snat}
	d := translateAll.Decide(
		policy.Container{Addresses: []netip.Prefix{netip.PrefixFrom(own, own.BitLen())}},
		policy.Flow{Source: own, Destination: far.Addr(), Protocol: entry.Protocol, Port: far.Port()})
	if d.To == seen {
		return policy.FixedSource
	}
	return policy.Masquerade
}

func protocolName(p policy.Protocol) string {
	const icmp, icmpv6 = 1, 58
	switch p {
	case policy.TCP:
		return "tcp"
	case policy.UDP:
		return "udp"
	case policy.SCTP:
		return "sctp"
	case icmp:
		return "icmp"
	case icmpv6:
		return "icmpv6"
	}
	return strconv.Itoa(int(p))
}

// recentOwners finds owners while containers come and go. It asks the address
// index for every event, because an address may change hands at any moment.
type recentOwners struct {
	node      *inventory.Snapshot
	byAddress map[netip.Addr]*owner
	emptied   time.Time
}

func (c *recentOwners) find(addr netip.Addr, now time.Time) *owner {
	// A container's last events may be read just after its DEL, so an owner is
	// trusted for a moment when its address has no claimant.
	const trusted, kept = time.Second, time.Hour
	key := c.node.Store().Claimant(addr)
	if o := c.byAddress[addr]; o != nil && (key == o.key || key == "") && now.Sub(o.read) < trusted {
		return o
	}
	if key == "" {
		return nil
	}
	r, _ := c.node.Store().Load(key) // doctor reports a damaged record
	if r == nil || r.BootID != c.node.State.BootID || !slices.Contains(r.Owned(), addr) {
		return nil
	}
	// IPv6 addresses are seldom reused, and the node caches every policy it loads.
	if now.Sub(c.emptied) > kept {
		clear(c.byAddress)
		if fresh, err := inventory.Read(c.node.Store().Dir, slog.New(slog.DiscardHandler)); err == nil {
			c.node, c.emptied = fresh, now
		}
	}
	o := newOwner(c.node, r)
	o.read, c.byAddress[addr] = now, o
	return o
}
