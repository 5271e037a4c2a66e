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

func (p packet) tableName() string { return "cni_ip_masq_trace_" + hex.EncodeToString(p.cookie[4:]) }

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
	if p.decoy.IsValid() {
		p.addDisguise(b)
	}
	// A copy, or a packet that IPVS sends anew, may have lost the flag.
	stop := p.match().Trace().Verdict(nft.Drop, "")
	addChain(b, Delivered, unix.NF_INET_LOCAL_IN, last, stop)
	addChain(b, Left, unix.NF_INET_POST_ROUTING, last, stop)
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
	err := b.Commit(conn)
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
