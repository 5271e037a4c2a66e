package links

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"ip-masq/pkg/policy"
)

// IPsec is the node's policies for outgoing packets, in the kernel's order.
type IPsec []netlink.XfrmPolicy

// ReadIPsec returns none where it cannot read them. It leaves out those of an
// xfrm interface, which apply only to what is routed there.
func ReadIPsec() IPsec {
	all, _ := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	all = slices.DeleteFunc(all, func(p netlink.XfrmPolicy) bool { return p.Dir != netlink.XFRM_DIR_OUT || p.Ifid != 0 })
	slices.SortStableFunc(all, func(a, b netlink.XfrmPolicy) int { return cmp.Compare(a.Priority, b.Priority) })
	return all
}

// Covers reports whether the first policy that matches a flow transforms it.
func (policies IPsec) Covers(f policy.Flow) bool {
	holds := func(n *net.IPNet, addr netip.Addr) bool { return n != nil && n.Contains(addr.AsSlice()) }
	for _, p := range policies {
		if holds(p.Src, f.Source) && holds(p.Dst, f.Destination) && (p.Proto == 0 || p.Proto == netlink.Proto(f.Protocol)) &&
			(p.DstPort == 0 || p.DstPort == int(f.Port)) && (p.Mark == nil || f.Mark&p.Mark.Mask == p.Mark.Value) {
			return len(p.Tmpls) > 0
		}
	}
	return false
}
