package iptables

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/policy"
)

// Prefix starts the name of every chain of ours.
const Prefix = "CNI-IPM"

// The node-wide chains, which send each container address to its rules.
const (
	NodeChain = "CNI-IPMASQ"
	LateChain = "CNI-IPMASQ-LATE"
	DropChain = "CNI-IPMASQ-DROP"
)

const (
	sharedPrefix = Prefix + "S-"
	epochPrefix  = Prefix + "E-"
	maxComment   = 255
)

func sharedChain(c *plan.Chain) string { return sharedPrefix + c.Hash }

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func tag(e *backend.Entry) string {
	if e.Missing.Comments {
		return ""
	}
	return `-m comment --comment "` + e.Names.Label(maxComment) + `" `
}

// dispatchRule uses goto, so that a flow is not compared with the other
// containers' addresses after its own.
func dispatchRule(e *backend.Entry, a backend.Address, h plan.Hook) xtables.Rule {
	if h == plan.Early {
		// The chain's name says who owns the address, even with no comment.
		return xtables.Rule(fmt.Sprintf("-s %s %s-g %s", single(a.Addr), tag(e), e.Key.Chain()))
	}
	return programRule(e, a, h)
}

// programRule sends an address's packets to its program.
func programRule(e *backend.Entry, a backend.Address, h plan.Hook) xtables.Rule {
	own := single(a.Addr).String()
	matches := "-s " + own + " "
	if h.SkipsSelfTraffic() {
		matches += "! -d " + own + " "
	}
	return xtables.Rule(matches + tag(e) + "-g " + sharedChain(a.Program[h]))
}

func containerRules(e *backend.Entry) []xtables.Rule {
	var rules []xtables.Rule
	for _, a := range e.Addresses {
		rules = append(rules, programRule(e, a, plan.Early))
	}
	return rules
}

// renderShared adds a chain and all that it leads to. It stops at one that
// exists, which may be nil for none.
func renderShared(into xtables.Chains, c *plan.Chain, missing backend.Missing, exists func(chain string) bool) {
	if c == nil || into[sharedChain(c)] != nil || exists != nil && exists(sharedChain(c)) {
		return
	}
	name := sharedChain(c)
	for _, r := range c.Rules {
		renderShared(into, r.Chain, missing, exists)
		action := renderAction(r, c.Family, missing)
		if r.ToSet == nil {
			for _, chance := range renderChance(r, missing) {
				into[name] = append(into[name], xtables.Rule(renderMatches(r)+chance+action))
			}
			continue
		}
		depth := 0
		if r.Action == plan.Keep || r.Action == plan.Jump {
			// In a sub-chain, RETURN and goto would come back to the wrong place.
			depth = treeDepth
		}
		renderTree(into, name, prefixesOf(r.ToSet), action, depth)
	}
}

// prefixesOf gives an empty set the address that no packet is sent to. Its chain would
// otherwise look flushed, and those that it leads to unused.
func prefixesOf(s *plan.Set) (prefixes []netip.Prefix) {
	for _, span := range s.Spans() {
		prefixes = span.AppendPrefixes(prefixes)
	}
	switch {
	case len(prefixes) > 0:
		return prefixes
	case s.Family == plan.IPv4:
		return []netip.Prefix{single(netip.IPv4Unspecified())}
	}
	return []netip.Prefix{single(netip.IPv6Unspecified())}
}

// iptables tries rules one by one, so a long list becomes a tree of chains.
// nf_tables allows 16 levels of jumps in all, which leaves two for each tree.
const treeDepth, treeLeaf = 2, 64

func renderTree(into xtables.Chains, name string, sorted []netip.Prefix, action string, depth int) {
	if depth == 0 || len(sorted) <= treeLeaf {
		for _, prefix := range sorted {
			into[name] = append(into[name], xtables.Rule(destination(prefix)+action))
		}
		return
	}
	branches := int(math.Ceil(math.Pow(float64(len(sorted))/treeLeaf, 1/float64(depth))))
	for _, group := range split(sorted, max(treeLeaf, len(sorted)/branches)) {
		stem := len(sharedPrefix) + len(names.NetworkHash(""))
		branch := name[:stem] + names.Hash([]byte(name+group[0].String()), len(name)-stem)
		into[name] = append(into[name], xtables.Rule(destination(cover(group))+"-j "+branch))
		renderTree(into, branch, group, action, depth-1)
	}
}

// split halves the list by address until no group is longer than size. The
// groups' covers then do not overlap, so a packet enters at most one.
func split(sorted []netip.Prefix, size int) [][]netip.Prefix {
	if len(sorted) <= size {
		return [][]netip.Prefix{sorted}
	}
	whole := cover(sorted)
	lower := netip.PrefixFrom(whole.Addr(), whole.Bits()+1)
	middle := slices.IndexFunc(sorted, func(p netip.Prefix) bool { return !lower.Contains(p.Addr()) })
	return append(split(sorted[:middle], size), split(sorted[middle:], size)...)
}

func cover(sorted []netip.Prefix) netip.Prefix { return plan.Cover(sorted[0], sorted[len(sorted)-1]) }

func destination(p netip.Prefix) string {
	if p.Bits() <= 0 {
		return ""
	}
	return "-d " + p.String() + " "
}

func protocolName(p policy.Protocol) string {
	switch p {
	case policy.TCP:
		return "tcp"
	case policy.UDP:
		return "udp"
	default:
		return "sctp"
	}
}

func portRange(r policy.PortRange, separator string) string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d%s%d", r.First, separator, r.Last)
}

func renderMatches(r plan.Rule) string {
	text := destination(r.To)
	if r.Out != "" {
		name, wild := strings.CutSuffix(r.Out, "*")
		if wild {
			name += "+"
		}
		text += "-o " + name + " "
	}
	if r.Protocol != 0 {
		text += "-p " + protocolName(r.Protocol) + " "
	}
	// iptables does not list a match for all ports.
	if r.Ports != (policy.PortRange{}) && r.Ports != (policy.PortRange{Last: math.MaxUint16}) {
		text += fmt.Sprintf("-m %s --dport %s ", protocolName(r.Protocol), portRange(r.Ports, ":"))
	}
	if r.AnyMark != 0 {
		text += "-m mark ! --mark 0x0"
		if r.AnyMark != math.MaxUint32 {
			text += fmt.Sprintf("/%#x", r.AnyMark)
		}
		text += " "
	}
	if r.DNATed {
		text += "-m conntrack --ctstate DNAT "
	}
	if r.IPsec {
		text += "-m policy --dir out --pol ipsec "
	}
	if r.Every != 0 {
		text += everyNth(int(r.Every))
	}
	return text
}

func everyNth(n int) string { return fmt.Sprintf("-m statistic --mode nth --every %d --packet 0 ", n) }

// renderChance returns a match for each rule that r becomes. nft cannot load a
// listing that has a probability, so with Native a few rules that each take every
// nth packet come within 2% of it.
func renderChance(r plan.Rule, missing backend.Missing) (matches []string) {
	if r.OutOf == 0 {
		return []string{""}
	}
	chance := float64(r.Chance) / float64(r.OutOf)
	if !missing.Native {
		return []string{fmt.Sprintf("-m statistic --mode random --probability %.6f ", chance)}
	}
	for wanted, passed := 1-chance, 1.0; passed-wanted > 0.02*min(chance, wanted); {
		every := math.Ceil(passed/(passed-wanted) - 1e-9) // less what rounding adds
		matches = append(matches, everyNth(int(every)))
		passed -= passed / every
	}
	return matches
}

func renderAction(r plan.Rule, f plan.Family, missing backend.Missing) string {
	random, ported := "", r.SourcePorts != policy.PortRange{}
	if r.Random {
		random = " --random-fully"
	}
	switch r.Action {
	case plan.Jump:
		return "-j " + sharedChain(r.Chain)
	case plan.Goto:
		return "-g " + sharedChain(r.Chain)
	case plan.Drop:
		return "-j DROP"
	case plan.Accept:
		return "-j ACCEPT"
	case plan.Keep:
		if missing.NETMAP || missing.Native {
			return "-j ACCEPT"
		}
		// A map onto all addresses leaves each as it is, and binds the flow.
		if f == plan.IPv6 {
			return "-j NETMAP --to ::/0"
		}
		return "-j NETMAP --to 0.0.0.0/0"
	case plan.Masquerade:
		if ported {
			return "-j MASQUERADE --to-ports " + portRange(r.SourcePorts, "-") + random
		}
		return "-j MASQUERADE" + random
	case plan.SNAT:
		to := r.Source.String()
		if ported && f == plan.IPv6 {
			to = "[" + to + "]"
		}
		if ported {
			to += ":" + portRange(r.SourcePorts, "-")
		}
		return "-j SNAT --to-source " + to + random
	default:
		return "-j RETURN"
	}
}

// same reports whether two rules mean the same. iptables lists a rule in its
// own order and spelling, which differ between versions.
func same(a, b xtables.Rule) bool {
	return a == b || a.Target() == b.Target() && slices.Equal(canonical(a), canonical(b))
}

func canonical(r xtables.Rule) []xtables.Option {
	options := slices.DeleteFunc(r.Options(), func(o xtables.Option) bool { return o.Name == "-m" })
	for i, o := range options {
		if prefix, err := netip.ParsePrefix(o.Value); err == nil {
			options[i].Value = prefix.String()
		} else if chance, err := strconv.ParseFloat(o.Value, 64); err == nil && o.Name == "--probability" {
			options[i].Value = fmt.Sprintf("%.6f", chance)
		}
	}
	slices.SortFunc(options, func(a, b xtables.Option) int { return cmp.Compare(a.Name, b.Name) })
	return options
}
