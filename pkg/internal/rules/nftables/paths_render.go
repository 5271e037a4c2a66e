package nftables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// pathRules writes the inet table. The main table's steer hook has labelled a
// chosen connection by the time that its first packet is routed here.
type pathRules struct {
	whole
	goal backend.PathGoal
	// programs holds the names of the plan's chains that have been added.
	programs map[string]bool
}

// The priorities of our hooks, among those at which other programs have theirs.
const (
	beforeAll       = -450
	afterReassembly = -390 // a fragment need not show a tunnel's port and VNI
	raw             = -300
	afterConntrack  = -190
	mangle          = -150
	afterDNAT       = dstnat + 5 // and ahead of plan.Steer
	afterAll        = 300
)

const (
	ctStateUntracked    = 1 << 6
	original, reply     = 0, 1
	anyTunnel           = egress.DevicePrefix + "*"
	sourcePortFrom      = 0
	destinationPortFrom = 2
)

func filterAt(number uint32, priority int32) nft.Hook {
	return nft.Hook{Type: "filter", Number: number, Priority: priority}
}

func inetTable(goal backend.PathGoal) *whole {
	r := pathRules{whole: whole{id: PathTable()}, goal: goal, programs: map[string]bool{}}
	if len(goal.Revisions) == 0 {
		return &r.whole
	}
	r.chain(ownerPrefix + goal.Owner)
	r.forward()
	if len(goal.Slots()) > 0 {
		r.first()
		r.wayBack()
		r.route()
		r.source()
		r.guard()
	}
	if len(goal.Tunnels) > 0 {
		r.input()
	}
	return &r.whole
}

func accept(e nft.Exprs) nft.Exprs { return e.Verdict(nft.Accept, "") }

func drop(e nft.Exprs) nft.Exprs { return e.Verdict(nft.Drop, "") }

func goTo(chain string) nft.Exprs { return nft.Exprs{}.Verdict(unix.NFT_GOTO, chain) }

func jump(chain string) nft.Exprs { return nft.Exprs{}.Verdict(unix.NFT_JUMP, chain) }

// join makes one rule of some parts.
func join(parts ...nft.Exprs) nft.Exprs { return slices.Concat(parts...) }

// each makes a rule for each of some alternative matches.
func each(matches []nft.Exprs, rest ...nft.Exprs) (rules []nft.Exprs) {
	for _, match := range matches {
		rules = append(rules, join(match, join(rest...)))
	}
	return rules
}

func in(name string) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_IIFNAME).Equals(nft.Name(name)...)
}

func out(name string) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_OIFNAME).Equals(nft.Name(name)...)
}

func not(key uint32, name string) nft.Exprs {
	return nft.Exprs{}.Meta(key).Cmp(unix.NFT_CMP_NEQ, nft.Name(name))
}

func going(direction byte) nft.Exprs { return nft.Exprs{}.Ct(unix.NFT_CT_DIRECTION).Equals(direction) }

func ofFamily(f plan.Family) nft.Exprs { return headerOf(f).match(nil) }

func ofProtocol(protocol byte) nft.Exprs {
	return nft.Exprs{}.Meta(unix.NFT_META_L4PROTO).Equals(protocol)
}

func withStatus(mask, value uint32) nft.Exprs {
	return nft.Exprs{}.Ct(unix.NFT_CT_STATUS).Bits(mask, value)
}

func withAnyStatus(bits uint32) nft.Exprs { return nft.Exprs{}.Ct(unix.NFT_CT_STATUS).AnyBit(bits) }

func marked(m plan.Mark) nft.Exprs { return nft.Exprs{}.Meta(unix.NFT_META_MARK).Bits(m.Mask, m.Value) }

func connMarked(m plan.Mark) nft.Exprs { return nft.Exprs{}.Ct(unix.NFT_CT_MARK).Bits(m.Mask, m.Value) }

func (r *pathRules) toPort() nft.Exprs {
	return ofProtocol(unix.IPPROTO_UDP).
		Payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, destinationPortFrom, 2, unix.NFT_REG_1).Equals(nft.Port(r.goal.Port)...)
}

func sourceOf(f plan.Family) nft.Exprs { return headerOf(f).loadSource(ofFamily(f)) }

func destinationOf(f plan.Family) nft.Exprs {
	h := headerOf(f)
	return h.loadDestination(ofFamily(f), h.length, unix.NFT_REG_1)
}

// within returns a rule for an address that was loaded, or none if no range is of its family.
func (r *pathRules) within(loaded nft.Exprs, f plan.Family, ranges []netip.Prefix, action nft.Exprs) []nft.Exprs {
	if s := plan.SetOf(f, ranges); s != nil {
		return []nft.Exprs{join(loaded.InSet(r.set(s)), action)}
	}
	return nil
}

// source binds a gateway's flows before any other NAT rule sees them.
func (r *pathRules) source() {
	var rules []nft.Exprs
	for _, e := range r.exits() {
		rules = append(rules, each(e.flows, jump(r.sourceChain(e)))...)
	}
	for _, t := range r.remotes() {
		for _, f := range r.carried(t) {
			translate := nft.Exprs{}.Address(t.InnerSource(f)).SNAT(headerOf(f).proto, nft.Translation{Random: true})
			if len(t.Ports) > 0 {
				translate = jump(r.program(plan.GatewaySource(f, poolOf(t.InnerSource(f)), t.Ports), r.programs))
			}
			rules = append(rules, each(r.chosen(), out(t.Device()), ofFamily(f), translate)...)
		}
	}
	if len(rules) > 0 {
		r.base("source", nft.Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: srcnat - 30}, rules...)
	}
}

func (r *pathRules) sourceChain(e exit) string {
	if e.tunnel.Floats {
		return r.keepingPorts(e.tunnel, e.family)
	}
	return r.program(plan.GatewaySource(e.family, e.to, e.ports), r.programs)
}

// remotes lists the tunnels that lead to other nodes.
func (r *pathRules) remotes() []egress.Tunnel {
	return slices.DeleteFunc(slices.Clone(r.goal.Tunnels), egress.Tunnel.IsServed)
}

func (r *pathRules) carried(t egress.Tunnel) []plan.Family {
	return slices.DeleteFunc(plan.Families(), func(f plan.Family) bool { return !r.goal.Carries(t, f) })
}
