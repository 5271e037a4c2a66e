package nftables

import (
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// forward keeps what is forwarded from the tunnels' port. It also takes off the mark that
// has done its work, since IPVS routes a reply once more, and would send it back by that.
func (r *pathRules) forward() {
	var rules []nft.Exprs
	ends := r.within(destinationOf(plan.IPv4), plan.IPv4, r.goal.Ends, drop(nil))
	if r.goal.Nodes != nil {
		ends = append(ends, r.amongNodes("port_nodes", destinationOf(plan.IPv4), drop(nil)))
	}
	if len(ends) > 0 {
		replies := going(reply).Verdict(unix.NFT_RETURN, "")
		r.chain("port", append([]nft.Exprs{replies}, ends...)...)
		rules = append(rules, join(r.toPort(), jump("port")))
	}
	if len(r.goal.Slots()) > 0 {
		rules = append(rules, r.unrouteChosen()...)
	}
	r.base("forward", filterAt(unix.NF_INET_FORWARD, mangle), rules...)
}

// guard keeps a chosen packet from any way but its own, whatever has become of the routes.
func (r *pathRules) guard() {
	// Other programs' marks were meant for the inner packet too.
	enter := accept(nft.Exprs{}.ReplaceMark(0))
	var entering, outward, homeward []nft.Exprs
	for _, t := range r.remotes() {
		entering = append(entering, join(out(t.Device()), enter))
	}
	for _, e := range r.exits() {
		way := not(unix.NFT_META_OIFNAME, anyTunnel)
		if e.link.Slot != 0 {
			way = out(e.link.Interface)
		}
		outward = append(outward, each(e.flows, accept(way))...)
	}
	for _, u := range r.goal.Uplinks {
		outward = append(outward, each(r.on(u.Slot), accept(out(u.Interface)))...)
	}
	for _, t := range r.goal.Served() {
		homeward = append(homeward, each(r.on(t.Slot), drop(not(unix.NFT_META_OIFNAME, t.Device())))...)
	}
	r.chain("guard", slices.Concat(
		[]nft.Exprs{drop(join(in(anyTunnel), out(anyTunnel)))},
		r.clamp(),
		entering,
		// What the node itself sends still has the mark. The link may be another program's
		// tunnel, whose outer packet that would lead back into it.
		[]nft.Exprs{r.unroute()},
		r.byDirection("guard", append(outward, drop(nil)), append(homeward, accept(nil))))...)
	r.base("last", filterAt(unix.NF_INET_POST_ROUTING, afterAll), each(r.chosen(), goTo("guard"))...)
}

// clamp works both ways, since a server that drops ICMP would stall a large transfer.
func (r *pathRules) clamp() []nft.Exprs {
	const flagsFrom, syn, tcpHeader = 13, 0x02, 20
	var rules []nft.Exprs
	for _, t := range r.goal.Tunnels {
		for _, f := range r.carried(t) {
			ipHeader := 20
			if f == plan.IPv6 {
				ipHeader = 40
			}
			size := uint16(t.MTU - ipHeader - tcpHeader)
			rules = append(rules, each([]nft.Exprs{in(t.Device()), out(t.Device())}, ofFamily(f).ClampMSS(size))...)
		}
	}
	if len(rules) == 0 {
		return nil
	}
	r.chain("clamp", rules...)
	opening := ofProtocol(unix.IPPROTO_TCP).Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, flagsFrom, 1, unix.NFT_REG_1).Mask([]byte{syn}).Cmp(unix.NFT_CMP_NEQ, []byte{0})
	return []nft.Exprs{join(opening, jump("clamp"))}
}
