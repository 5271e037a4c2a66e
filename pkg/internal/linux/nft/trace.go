package nft

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// TraceGroup is the multicast group of trace events, as Subscribe takes it.
const TraceGroup = 1 << (unix.NFNLGRP_NFTRACE - 1)

// AddOwnedTable makes a table that the kernel deletes when the socket closes,
// and that no flush touches. It takes Linux 5.12.
func (b *Batch) AddOwnedTable() {
	const owned = 2
	b.add(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE|unix.NLM_F_EXCL, attrs{}.PutUint32(unix.NFTA_TABLE_FLAGS, owned))
}

// Trace has the kernel report each rule that the packet matches from here on.
func (e Exprs) Trace() Exprs {
	set := attrs{}.PutUint32(unix.NFTA_META_KEY, unix.NFT_META_NFTRACE).PutUint32(unix.NFTA_META_SREG, unix.NFT_REG_1)
	return e.immediate(unix.NFT_REG_1, value([]byte{1})).add("meta", set)
}

// ShowConnMark gives the packet its connection's mark, which trace events then show.
func (e Exprs) ShowConnMark() Exprs { return e.Ct(unix.NFT_CT_MARK).setMeta(unix.NFT_META_MARK) }

// ShowLabels is ShowConnMark for a quarter of the connection's labels.
func (e Exprs) ShowLabels(quarter int) Exprs {
	return e.Ct(unix.NFT_CT_LABELS).
		add("meta", attrs{}.PutUint32(unix.NFTA_META_KEY, unix.NFT_META_MARK).PutUint32(unix.NFTA_META_SREG, uint32(unix.NFT_REG32_00+quarter)))
}

// NoTrack keeps the packet out of conntrack.
func (e Exprs) NoTrack() Exprs { return e.add("notrack", nil) }

// TraceEvent is a traced packet's meeting with a rule, or with a chain's end.
type TraceEvent struct {
	// ID is the same for a packet's events within one base chain.
	ID    uint32
	Table TableID
	Chain string
	// Handle is the rule's, and 0 at the end of a chain.
	Handle uint64
	Drops  bool
	// Leads is set if the rule jumps, goes to a chain, or returns.
	Leads bool
	Mark  uint32

	// The rest is set only in the first event of each base chain.
	Source, Destination netip.Addr
	// Transport is the transport header and what follows it, up to 20 bytes.
	Transport []byte
	Out       int
}

// DecodeTrace reads a message of TraceGroup.
func DecodeTrace(m nfnetlink.Message) TraceEvent {
	a := m.Attrs
	event := TraceEvent{
		ID:        uint32(a.Get(unix.NFTA_TRACE_ID).Uint()),
		Table:     TableID{m.Family, a.Get(unix.NFTA_TRACE_TABLE).Text()},
		Chain:     a.Get(unix.NFTA_TRACE_CHAIN).Text(),
		Mark:      uint32(a.Get(unix.NFTA_TRACE_MARK).Uint()),
		Transport: slices.Clone(a.Get(unix.NFTA_TRACE_TRANSPORT_HEADER)),
		Out:       int(a.Get(unix.NFTA_TRACE_OIF).Uint()),
	}
	switch a.Get(unix.NFTA_TRACE_TYPE).Uint() {
	case unix.NFT_TRACETYPE_POLICY:
		event.Drops = a.Get(unix.NFTA_TRACE_POLICY).Uint() == Drop
	case unix.NFT_TRACETYPE_RULE:
		event.Handle = a.Get(unix.NFTA_TRACE_RULE_HANDLE).Uint()
		verdict := int32(a.Get(unix.NFTA_TRACE_VERDICT).Get(unix.NFTA_VERDICT_CODE).Uint())
		// The higher bytes of a verdict may hold an errno.
		event.Drops = uint8(verdict) == Drop
		event.Leads = verdict == unix.NFT_JUMP || verdict == unix.NFT_GOTO || verdict == unix.NFT_RETURN
	}
	switch header := a.Get(unix.NFTA_TRACE_NETWORK_HEADER); {
	case len(header) >= 20 && header[0]>>4 == 4:
		event.Source, event.Destination = netip.AddrFrom4([4]byte(header[12:])), netip.AddrFrom4([4]byte(header[16:]))
	case len(header) >= 40 && header[0]>>4 == 6:
		event.Source, event.Destination = netip.AddrFrom16([16]byte(header[8:])), netip.AddrFrom16([16]byte(header[24:]))
	}
	return event
}
