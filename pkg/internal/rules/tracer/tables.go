package tracer

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
)

// Stage is how far a packet came. Each is a base chain of the trace's table,
// where the kernel reports the packet even if the chain is empty.
type Stage string

// The stages. At the last three the trace drops its packet.
const (
	Unseen      Stage = ""
	Prerouting  Stage = "prerouting"
	Routing     Stage = "routing"
	Input       Stage = "input"
	Forward     Stage = "forward"
	Output      Stage = "output"
	Postrouting Stage = "postrouting"
	SourceNAT   Stage = "srcnat"
	Delivered   Stage = "delivered"
	Left        Stage = "left"
	Bridged     Stage = "bridged"
)

const (
	first = math.MinInt32 + 1
	// last is just before conntrack confirms an entry, so none is left.
	last = math.MaxInt32 - 1
	// NAT chains of any priority run together at 100.
	beforeSourceNAT = 99
)

func (p packet) newTable(family uint8) *nft.Batch {
	b := &nft.Batch{Table: nft.TableID{Family: family, Name: p.tableName()}}
	b.AddOwnedTable()
	return b
}

const tablePrefix = "cni_ip_masq_trace_"

func (p packet) tableName() string { return tablePrefix + hex.EncodeToString(p.cookie[4:]) }

func addChain(b *nft.Batch, name Stage, hook uint32, priority int32, rules ...nft.Exprs) {
	b.AddBaseChain(string(name), nft.Hook{Type: "filter", Number: hook, Priority: priority})
	b.AddRules(string(name), rules)
}

// nodeTable follows the packet through the node's IP hooks.
func (p packet) nodeTable() *nft.Batch {
	b := p.newTable(unix.NFPROTO_INET)
	addChain(b, Prerouting, unix.NF_INET_PRE_ROUTING, first, p.match().Trace())
	addChain(b, Routing, unix.NF_INET_PRE_ROUTING, last)
	addChain(b, Input, unix.NF_INET_LOCAL_IN, first)
	addChain(b, Forward, unix.NF_INET_FORWARD, first)
	addChain(b, Postrouting, unix.NF_INET_POST_ROUTING, first)
	addChain(b, SourceNAT, unix.NF_INET_POST_ROUTING, beforeSourceNAT)
	addChain(b, Output, unix.NF_INET_LOCAL_OUT, first, append(p.refusals(), p.match().Trace())...)
	if p.decoy.IsValid() {
		p.addDisguise(b)
	}
	// A copy, or a packet that IPVS sends anew, may have lost the flag.
	stop := p.match().Trace().Verdict(nft.Drop, "")
	addChain(b, Delivered, unix.NF_INET_LOCAL_IN, last, stop)
	addChain(b, Left, unix.NF_INET_POST_ROUTING, last, stop)
	return b
}

// refusals keeps the node from telling the packet's supposed sender that it was refused.
func (p packet) refusals() []nft.Exprs {
	const icmpHeader, sequenceAt, acknowledgementAt, flagsAt, reset = 8, 4, 8, 13, 0x04
	icmp, ipHeader := byte(unix.IPPROTO_ICMP), 20
	if p.from.Addr().Is6() {
		icmp, ipHeader = unix.IPPROTO_ICMPV6, 40
	}
	dropWith := func(e nft.Exprs, offset int, data []byte) nft.Exprs {
		return e.Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, uint32(offset), uint32(len(data)), unix.NFT_REG_1).Equals(data...).Verdict(nft.Drop, "")
	}
	resets := func() nft.Exprs {
		return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(unix.IPPROTO_TCP).
			Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, flagsAt, 1, unix.NFT_REG_1).Mask([]byte{reset}).Equals(reset)
	}
	next := binary.BigEndian.AppendUint32(nil, binary.BigEndian.Uint32(p.cookie[:])+1)
	return []nft.Exprs{
		dropWith(nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(icmp), icmpHeader+ipHeader+p.cookieOffset(), p.cookie[:]),
		dropWith(resets(), acknowledgementAt, next),
		dropWith(resets(), sequenceAt, p.cookie[4:]),
	}
}

// The rule of each of these chains is reported only if it holds for the packet.
const (
	ifUntracked = "if_untracked"
	ifReply     = "if_reply"
	ifTracked   = "if_tracked"
	ifLabelled  = "if_labelled"
)

// trackingChains tell what conntrack makes of the packet.
func (p packet) trackingChains() *nft.Batch {
	const afterConntrack, stateUntracked, directionReply = -199, 1 << 6, 1
	b := &nft.Batch{Table: nft.TableID{Family: unix.NFPROTO_INET, Name: p.tableName()}}
	addChain(b, ifUntracked, unix.NF_INET_PRE_ROUTING, afterConntrack, p.match().Ct(unix.NFT_CT_STATE).AnyBit(stateUntracked))
	addChain(b, ifReply, unix.NF_INET_PRE_ROUTING, afterConntrack, p.match().Ct(unix.NFT_CT_DIRECTION).Equals(directionReply))
	addChain(b, ifTracked, unix.NF_INET_POST_ROUTING, last-1, p.match().ShowConnMark())
	return b
}

// labelChain is apart from the others, since a kernel may lack labels.
func (p packet) labelChain() *nft.Batch {
	b := &nft.Batch{Table: nft.TableID{Family: unix.NFPROTO_INET, Name: p.tableName()}}
	addChain(b, ifLabelled, unix.NF_INET_POST_ROUTING, last-1,
		p.match().ShowLabels(0), p.match().ShowLabels(1), p.match().ShowLabels(2), p.match().ShowLabels(3))
	return b
}

// bridgeTable stops a packet that goes from port to port past the IP hooks.
// With br_netfilter it would stop the packet too soon, before source NAT.
func (p packet) bridgeTable() *nft.Batch {
	b := p.newTable(unix.NFPROTO_BRIDGE)
	addChain(b, Prerouting, unix.NF_INET_PRE_ROUTING, first, p.match().Trace())
	addChain(b, Bridged, unix.NF_INET_POST_ROUTING, last, p.match().Verdict(nft.Drop, ""))
	return b
}

// containerTable keeps the packet out of the container's own conntrack and NAT,
// and off every link but the one to the node.
func (p packet) containerTable(link int) *nft.Batch {
	b := p.newTable(unix.NFPROTO_INET)
	addChain(b, "output", unix.NF_INET_LOCAL_OUT, first, p.match().NoTrack())
	astray := p.match().Meta(unix.NFT_META_OIF).Cmp(unix.NFT_CMP_NEQ, binary.NativeEndian.AppendUint32(nil, uint32(link)))
	addChain(b, Postrouting, unix.NF_INET_POST_ROUTING, last, astray.Verdict(nft.Drop, ""))
	return b
}

func commit(b *nft.Batch, conn *nfnetlink.Conn) error {
	err := conn.OpenAsOwner()
	if err == nil {
		err = b.Commit(conn)
	}
	refused := errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err)
	switch {
	case refused && b.Table.Family == unix.NFPROTO_BRIDGE:
		return fmt.Errorf("on a bridge without br_netfilter a trace needs the module nft_meta_bridge, and this kernel refuses its table (%w); load either", err)
	case refused:
		return fmt.Errorf("a trace needs nf_tables, as of Linux 5.12, and this kernel refuses its table (%w); explain and flows work without", err)
	case err != nil:
		return fmt.Errorf("making the trace's table: %w", err)
	}
	return nil
}
