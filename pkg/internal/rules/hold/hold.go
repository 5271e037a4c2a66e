// Package hold is what the kernel does with a sender on Docker's bridges that we do not
// know yet, since Docker tells of a container only after it has started. A bridge table
// marks what such a sender gives the node to route. An inet table drops that where its
// source may depend on who the sender is, and gives the rest the network's policy.
package hold

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

const (
	// Table names both tables.
	Table = "cni_ip_masq_docker"
	// Mark is the bit that an unknown sender's packets carry.
	Mark = 0x10000000
	// NewBridges starts the name of each bridge that Docker names itself, but for docker0.
	NewBridges = "br-"
	// Veths starts the name of each veth that Docker makes.
	Veths = "veth"
)

// Policy is how unknown senders are treated.
type Policy struct {
	// Held matches the flows that are dropped, by destination, protocol and port.
	Held []policy.SNAT
	// Network decides the rest. It must have no gateway or interface.
	Network policy.Policy
}

// Senders says where the hold applies, and whom it lets go.
type Senders struct {
	// Bridges are Docker's. So is each whose name starts with NewBridges, unless it is among Others.
	Bridges, Others []string
	Known           []Sender
}

// Sender is a veth and the addresses behind it, each with its subnet's length.
type Sender struct {
	Veth      string         `json:"veth"`
	Addresses []netip.Prefix `json:"addresses"`
}

// nft's numbers for the types of keys, and how it packs those of a concatenation.
const typeIPv4, typeIPv6, typeName, concatShift = 7, 8, 41, 6

func nameSet(name string) nft.Set {
	return nft.Set{Name: name, KeyLen: unix.IFNAMSIZ, KeyType: typeName}
}

// version is what differs between IPv4 and IPv6.
type version struct {
	family                  plan.Family
	suffix                  string
	nfproto                 uint8
	etherType               uint16
	source, length, keyType uint32
}

func versions() [2]version {
	return [2]version{
		{plan.IPv4, "4", unix.NFPROTO_IPV4, unix.ETH_P_IP, 12, 4, typeIPv4},
		{plan.IPv6, "6", unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 8, 16, typeIPv6},
	}
}

func goTo(e nft.Exprs, chain string) nft.Exprs { return e.Verdict(unix.NFT_GOTO, chain) }

// onDockersBridges ends a chain with verdict for what came by one of them.
func onDockersBridges(verdict int32, chain string) []nft.Exprs {
	bridge := func() nft.Exprs { return nft.Exprs{}.Meta(unix.NFT_META_IIFNAME) }
	return []nft.Exprs{
		bridge().InSet("bridges").Verdict(verdict, chain),
		bridge().InSet("others").Verdict(unix.NFT_RETURN, ""),
		bridge().Equals(nft.Name(NewBridges+"*")...).Verdict(verdict, chain),
	}
}

// markingTable leaves alone the frames that neighbours send each other. It marks on
// every bridge, since many kernels cannot tell a frame's bridge in this family.
func markingTable(s Senders) *table {
	t := newTable(unix.NFPROTO_BRIDGE)
	routed := nft.Exprs{}.Meta(unix.NFT_META_PKTTYPE).Equals(unix.PACKET_HOST).Meta(unix.NFT_META_IIFNAME).Equals(nft.Name(Veths + "*")...)
	var veths []string
	var subnets []netip.Prefix
	for _, known := range s.Known {
		veths, subnets = append(veths, known.Veth), append(subnets, known.Addresses...)
	}
	var accepts, marks []nft.Exprs
	for _, v := range versions() {
		match := func() nft.Exprs {
			return nft.Exprs{}.Meta(unix.NFT_META_PROTOCOL).Equals(binary.BigEndian.AppendUint16(nil, v.etherType)...)
		}
		pairs := nft.Set{Name: "known" + v.suffix, KeyLen: unix.IFNAMSIZ + v.length, KeyType: typeName<<concatShift | v.keyType}
		ranges := nft.Set{Name: "subnets" + v.suffix, Flags: unix.NFT_SET_INTERVAL, KeyLen: v.length, KeyType: v.keyType}
		t.members[pairs], t.members[ranges] = v.pairsOf(s.Known), nftables.Intervals(plan.SetOf(v.family, subnets))
		pair := match().Meta(unix.NFT_META_IIFNAME).Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, v.source, v.length, unix.NFT_REG_2)
		accepts = append(accepts, pair.InSet(pairs.Name).Verdict(nft.Accept, ""))
		marks = append(marks, goTo(match().Payload(unix.NFT_PAYLOAD_NETWORK_HEADER, v.source, v.length, unix.NFT_REG_1).InSet(ranges.Name), "unknown"))
	}
	t.members[nameSet("veths")] = nameElements(veths)
	// Ahead of br_netfilter, which shows the frame to the inet hooks.
	t.hooks["prerouting"] = nft.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: -300}
	t.Chains["prerouting"] = append(accepts, goTo(routed, "sender"))
	// A known container may route for addresses that are not Docker's, as a VPN server does.
	t.Chains["sender"] = append(marks, nft.Exprs{}.Meta(unix.NFT_META_IIFNAME).InSet("veths").Verdict(nft.Accept, ""), goTo(nil, "unknown"))
	t.Chains["unknown"] = []nft.Exprs{nft.Exprs{}.SetMark(Mark, Mark)}
	return t
}

func (v version) pairsOf(senders []Sender) (pairs []nft.Element) {
	for _, s := range senders {
		for _, own := range s.Addresses {
			if plan.FamilyOf(own.Addr()) == v.family {
				pairs = append(pairs, nft.Element{Key: string(nft.Name(s.Veth)) + string(own.Addr().AsSlice())})
			}
		}
	}
	return pairs
}

// policyTable goes by the bridge too, since other programs may use the same bit.
func policyTable(p *Policy, s Senders, noIPsec bool) *table {
	t := newTable(unix.NFPROTO_INET)
	t.members[nameSet("bridges")], t.members[nameSet("others")] = nameElements(s.Bridges), nameElements(s.Others)
	unmarked := nft.Exprs{}.Meta(unix.NFT_META_MARK).Bits(Mark, 0).Verdict(unix.NFT_RETURN, "")
	// What came by another program's bridge loses the mark before any of that one's rules see it.
	t.hooks["prerouting"] = nft.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: -460}
	t.Chains["dockers"] = onDockersBridges(nft.Accept, "")
	t.Chains["prerouting"] = []nft.Exprs{
		unmarked, nft.Exprs{}.Verdict(unix.NFT_JUMP, "dockers"), nft.Exprs{}.Meta(nft.MetaIIFKind).Equals(nft.Name("bridge")...).SetMark(Mark, 0),
	}
	// It goes by direction, not by state: a newcomer's packets may fit its predecessor's connection.
	const reply = 1
	bodies := map[string][]nft.Exprs{"forward": {nft.Exprs{}.Ct(unix.NFT_CT_DIRECTION).Equals(reply).Verdict(nft.Accept, "")}}
	for _, v := range versions() {
		enter := func(base string, c *plan.Chain) {
			bodies[base] = append(bodies[base], goTo(nft.Exprs{}.Meta(unix.NFT_META_NFPROTO).Equals(v.nfproto), t.Add(c)))
		}
		if v.family == plan.IPv4 || p.Network.EnableIPv6 {
			program := plan.Compile(&p.Network, policy.Container{}, plan.Target{Family: v.family, Random: true, NoIPsec: noIPsec, NoDrop: true}, new(plan.Sets))
			enter("forward", heldChain(p.Held, v.family))
			enter("early", program[plan.Early])
			enter("late", program[plan.Late])
		}
	}
	// Each NAT chain comes just before the one in which the address's last owner may still have rules.
	for name, hook := range map[string]nft.Hook{
		"forward": {Type: "filter", Number: unix.NF_INET_FORWARD, Priority: -170},
		"early":   {Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: 79},
		"late":    {Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: 119},
	} {
		t.hooks[name] = hook
		t.Chains[name] = append([]nft.Exprs{unmarked}, onDockersBridges(unix.NFT_GOTO, name+"_unknown")...)
		t.Chains[name+"_unknown"] = bodies[name]
	}
	return t
}

func heldChain(held []policy.SNAT, f plan.Family) *plan.Chain {
	chain := &plan.Chain{Role: "held", Hash: "flows", Family: f}
	for _, flows := range held {
		rule := plan.Rule{ToSet: plan.SetOf(f, flows.Destinations), Protocol: flows.Protocol, Action: plan.Drop}
		if rule.ToSet == nil && len(flows.Destinations) > 0 || flows.To.IsValid() && plan.FamilyOf(flows.To) != f {
			continue
		}
		ports := flows.Ports
		if len(ports) == 0 {
			ports = []policy.PortRange{{}}
		}
		for _, rule.Ports = range ports {
			if !slices.Contains(chain.Rules, rule) {
				chain.Rules = append(chain.Rules, rule)
			}
		}
	}
	return chain
}
