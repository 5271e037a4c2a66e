package nftables

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

const vniFrom = 12

// ofTunnel matches a packet to the tunnels' port by its VNI, since any masqueraded flow may happen to have the port.
func ofTunnel(t egress.Tunnel) nft.Exprs {
	return nft.Exprs{}.Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, vniFrom, 3, unix.NFT_REG_1).Equals(byte(t.VNI>>16), byte(t.VNI>>8), byte(t.VNI))
}

// outer returns the rule that admits the tunnels' own packets.
func (r *pathRules) outer() nft.Exprs {
	var byTunnel []nft.Exprs
	for _, t := range r.goal.Tunnels {
		name, peers := "outer_"+t.Device(), []netip.Prefix{netip.PrefixFrom(t.Node.Address, 32)}
		device := r.goal.AsDevice(t)
		byTunnel = append(byTunnel, join(ofTunnel(device), goTo(name)))

		rules := []nft.Exprs{drop(destinationOf(plan.IPv4).Cmp(unix.NFT_CMP_NEQ, t.Local.AsSlice()))}
		if r.goal.IsTwin(t) {
			byTunnel = slices.Insert(byTunnel, 0, join(toAddress(t.Local), ofTunnel(t), goTo(name)))
			rules = append(rules, setVNI(device))
		}
		for _, kind := range []string{"bridge", "veth"} {
			// A container could claim a peer's address. An uplink of these kinds passes.
			rules = append(rules, drop(nft.Exprs{}.Meta(nft.MetaIIFKind).Equals(nft.Name(kind)...).NoWayBack()))
		}
		if t.IsServed() {
			rules, peers = append(rules, r.within(sourceOf(plan.IPv4), plan.IPv4, r.goal.Containers, drop(nil))...), t.From
		}
		rules = append(rules, r.within(sourceOf(plan.IPv4), plan.IPv4, peers, accept(nft.Exprs{}.NoTrack()))...)
		if t.FromNodes {
			rules = append(rules, r.amongNodes(name+"_nodes", sourceOf(plan.IPv4), accept(nft.Exprs{}.NoTrack())))
		}
		r.chain(name, append(rules, drop(nil))...)
	}
	r.chain("outer", byTunnel...)
	return join(r.toPort(), goTo("outer"))
}

func (r *pathRules) outerLocal() (rules []nft.Exprs) {
	for _, t := range r.goal.Tunnels {
		pass := accept(nft.Exprs{}.NoTrack())
		if name := "twin_" + t.Device(); r.goal.IsTwin(t) {
			r.chain(name, setVNI(t), pass)
			pass = goTo(name)
		}
		rules = append(rules, join(r.toPort(), ofTunnel(r.goal.AsDevice(t)), pass))
	}
	return rules
}

// arrivals returns the rule for what comes out of the tunnels, if there are any.
func (r *pathRules) arrivals() []nft.Exprs {
	var rules []nft.Exprs
	for _, t := range r.goal.Tunnels {
		name := "from_" + t.Device()
		if t.IsServed() {
			r.chain(name, r.fromSender(t)...)
		} else {
			r.chain(name, r.fromGateway(t)...)
		}
		rules = append(rules, join(in(t.Device()), goTo(name)))
	}
	if len(rules) == 0 {
		return nil
	}
	r.chain("arrivals", append(rules, drop(nil))...)
	return []nft.Exprs{join(in(anyTunnel), goTo("arrivals"))}
}

const solicitation, advertisement = 135, 136

func neighbourDiscovery(kind byte) nft.Exprs {
	return ofProtocol(unix.IPPROTO_ICMPV6).Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, unix.NFT_REG_1).Equals(kind)
}

// probes matches solicitations for the link itself. The kernel would forward one to any other address.
func probes() (matches []nft.Exprs) {
	for _, start := range [][]byte{{0xff, 0x02}, {0xfe, 0x80}} {
		onLink := headerOf(plan.IPv6).loadDestination(ofFamily(plan.IPv6), uint32(len(start)), unix.NFT_REG_1).Equals(start...)
		matches = append(matches, join(onLink, neighbourDiscovery(solicitation)))
	}
	return matches
}

// fromGateway takes only the packets of chosen connections. It ties a TCP connection to the node
// that has answered it, and one that the far end opens to the node by which it comes.
func (r *pathRules) fromGateway(t egress.Tunnel) []nft.Exprs {
	mark, pass := r.goal.Mask.Mark(t.Slot), r.send(t.Slot)
	pin := join(nft.Exprs{}.SetConnMark(mark.Mask, mark.Value), label(egress.Label{Pin: t.Slot}), pass)
	rules := each(r.pinnedTo(t), pass)
	for _, g := range r.goal.Groups {
		if slices.Contains(g.Tunnels, t.VNI) {
			rules = slices.Concat(rules,
				each(r.on(g.Slot), ofProtocol(unix.IPPROTO_TCP), pin),
				each(r.on(g.Slot), labelled(egress.Label{Inward: true}), pin),
				each(r.on(g.Slot), pass))
		}
	}
	return append(rules, join(ofFamily(plan.IPv6), neighbourDiscovery(advertisement), noteAnswer(t)), drop(nil))
}

// fromSender lets through only what the gateway's own policy could have sent.
func (r *pathRules) fromSender(t egress.Tunnel) []nft.Exprs {
	// Beside another program's, our mark would keep a routing rule for that from matching.
	ours := r.goal.Mask.Route(t.Slot).Value
	shared := nft.Exprs{}.Meta(unix.NFT_META_MARK).Cmp(unix.NFT_CMP_NEQ, nft.Number(ours))
	rules := []nft.Exprs{join(shared, marked(plan.Mark{Value: ours, Mask: ours})).SetMark(ours, 0)}
	rules = append(rules, each(r.on(t.Slot), accept(nil))...)

	mark := r.goal.Mask.Mark(t.Slot)
	rules = slices.Concat(rules, each(probes(), accept(nil)), r.noteStale(t))
	rules = append(rules,
		drop(nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(ctStateInvalid|ctStateUntracked)),
		drop(withAnyStatus(ctStatusConfirmed|ctStatusDNAT)),
		drop(labelled(egress.Label{})),
		connMarked(plan.Mark{Mask: mark.Mask}).SetConnMark(mark.Mask, mark.Value))
	senders := "senders_" + t.Device()
	for _, f := range r.carried(t) {
		rules = append(rules, r.within(destinationOf(f), f, r.goal.Containers, drop(nil))...)
		rules = append(rules, r.within(sourceOf(f), f, append(slices.Clip(t.From), egress.AllSenders6()), goTo(senders))...)
	}
	if t.FromNodes && r.goal.Carries(t, plan.IPv4) {
		rules = append(rules, r.amongNodes(senders+"_nodes", sourceOf(plan.IPv4), goTo(senders)))
	}

	var tries []nft.Exprs
	for _, c := range r.goal.Admission[t.Slot] {
		tries = append(tries, join(ofFamily(c.Family), jump(r.program(c, r.programs))))
	}
	r.chains = append(r.chains, wholeChain{name: senders, rules: append(tries, drop(nil)), unknown: r.goal.Admission == nil})
	return append(rules, drop(nil))
}

// The kernel probes a neighbour that it has not resolved twice a second, and one that it has
// only while there is traffic. So the answers are noted in a set, and then kept from it.

// answeringSet holds the families in which a tunnel's gateway has lately answered.
func answeringSet(t egress.Tunnel) nft.Set {
	const nfProto = 2 // nft's number for the type
	return nft.Set{Name: "answering_" + t.Device(), Flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL, KeyLen: 1, KeyType: nfProto, Timeout: 2 * time.Second}
}

func answers(t egress.Tunnel) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_NFPROTO).InSet(answeringSet(t).Name)
}

func noteAnswer(t egress.Tunnel) nft.Exprs {
	return drop(nft.Exprs{}.Meta(unix.NFT_META_NFPROTO).Refresh(answeringSet(t).Name))
}

// Answers reports whether a tunnel's gateway has answered one of its last probes.
func (t PathTables) Answers(tunnel egress.Tunnel, f plan.Family) (bool, error) {
	return PathTable().HasElement(t.Conn, answeringSet(tunnel).Name, string([]byte{headerOf(f).proto}))
}

func (r *pathRules) input() {
	// Only the kernel's routing knows all that is the node's own. This is ahead of IPVS.
	rules := append(each(r.chosen(), drop(in(anyTunnel))), drop(join(r.toPort(), withAnyStatus(ctStatusDNAT))))
	r.base("input", filterAt(unix.NF_INET_LOCAL_IN, mangle), rules...)

	r.strays()

	// No IP hook sees ARP but in its outer packet, which counts only if the firewall has let it in.
	const innerTypeFrom = 28
	carriesARP := nft.Exprs{}.Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, innerTypeFrom, 2, unix.NFT_REG_1).Equals(etherType(unix.ETH_P_ARP)...)
	var byTunnel []nft.Exprs
	for _, t := range r.remotes() {
		r.sets = append(r.sets, answeringSet(t))
		byTunnel = append(byTunnel, join(ofTunnel(r.goal.AsDevice(t)), noteAnswer(t)))
	}
	if len(byTunnel) > 0 {
		r.chain("arp_answers", byTunnel...)
		r.base("last_input", filterAt(unix.NF_INET_LOCAL_IN, afterAll), join(r.toPort(), carriesARP, goTo("arp_answers")))
	}
}
