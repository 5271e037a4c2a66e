// Package flows joins conntrack's entries with the records, to say which
// container is behind each connection, and keeps that in the flow log.
package flows

import (
	"cmp"
	"net/netip"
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
	// Host is the name in hosts by which the container learnt the far end's address.
	Host string `json:"host,omitempty"`
	// Verdict is what happened, by whoever's rule. So it is never Yield.
	Verdict policy.Verdict `json:"verdict"`
	// Passage is set for the verdict Gateway. A sender's TranslatedSource is then what the gateway sees.
	*Passage
	// Uncertain is set if it was read so late that the address's previous owner may have opened it.
	Uncertain bool `json:"uncertain,omitempty"`

	// Answered and Closed are conntrack's, when the flow was read.
	Answered bool `json:"-"`
	Closed   bool `json:"-"`
	// toPorts is the setting by which this node chose its port.
	toPorts []policy.PortRange
}

// Each passes every tracked connection of a container to visit, and on a gateway those of its senders.
func Each(n *inventory.Snapshot, visit func(Flow)) error {
	owners := map[netip.Addr]*owner{}
	for addr, r := range n.Owners() {
		owners[addr] = newOwner(n, r)
	}
	sources := sources{}
	return conntrack.Each(func(entry conntrack.Flow) {
		if flow := flowOf(owners[entry.Original.Source.Addr()], n.State.Paths, sources, entry); flow != nil {
			visit(*flow)
		}
	})
}

// owner is what a flow needs of a record.
type owner struct {
	names    names.Attachment
	key      names.Key
	identity config.Identity
	snat     []policy.SNAT
	toPorts  []policy.PortRange
	// namesOf is nil unless its policy has hosts.
	namesOf func(netip.Addr) []string
	// added is when it got the address, and read when its record was last seen.
	added, read time.Time
}

func newOwner(n *inventory.Snapshot, r *records.Record) *owner {
	p, _ := n.PolicyOf(r) // if it is lost, the address alone tells snat from masquerade
	return &owner{names: r.Attachment, key: r.Key(), identity: inventory.IdentityOf(r), snat: p.SNAT, toPorts: p.ToPorts, namesOf: p.NamesOf, added: r.Added}
}

func (o *owner) flow(entry conntrack.Flow) Flow {
	return Flow{
		Attachment: o.names, Identity: o.identity, Protocol: entry.ProtocolName(),
		Source: entry.Original.Source, Destination: entry.Original.Destination,
		TranslatedSource: entry.Reply.Destination, TranslatedDestination: entry.Reply.Source,
		Answered: entry.Answered, Closed: entry.Closed, toPorts: o.toPorts, Host: o.hostOf(entry.Reply.Source.Addr()),
	}
}

func (o *owner) hostOf(far netip.Addr) (host string) {
	if o.namesOf == nil {
		return ""
	}
	known := o.namesOf(far)
	for _, entry := range o.snat {
		host = cmp.Or(host, entry.Hosts.Among(known))
	}
	return host
}

func (o *owner) verdict(entry conntrack.Flow, known sources) policy.Verdict {
	own, seen, far := entry.Original.Source.Addr(), entry.Reply.Destination.Addr(), entry.Reply.Source
	if seen == own {
		return policy.Keep
	}
	// That it was translated is known, so only the snat entries need asking.
	translateAll := policy.Policy{Masquerade: true, MasqLinkLocal: true, MasqLinkLocalIPv6: true, EnableIPv6: true, SNAT: o.snat, NamesOf: o.namesOf}
	d := translateAll.Decide(
		policy.Container{Addresses: []netip.Prefix{netip.PrefixFrom(own, own.BitLen())}},
		policy.Flow{Source: own, Destination: far.Addr(), Protocol: entry.Protocol, Port: far.Port()})
	// The entry that gave the address may have left the policy since.
	if d.Allows(seen) || !known.canMasquerade(seen, far.Addr()) {
		return policy.FixedSource
	}
	return policy.Masquerade
}
