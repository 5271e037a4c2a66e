package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// other is another program's rule that settles a flow's source NAT in its table.
type other struct {
	where string
	// place is zero for a native nftables table.
	place backend.RuleSet
	// family is 0 for both.
	family   plan.Family
	priority int32
	// aheadOfUs is set if it comes before our first jump in the same table.
	aheadOfUs bool
	// trail holds the names and comments on the way to it, which give its author away.
	trail string

	source, destination netip.Prefix
	// notSource holds the sources that it spares.
	notSource      []netip.Prefix
	accepts, ipsec bool
	remove         string
}

const srcnat, deepestJump = 100, 16

// narrow returns the tighter of two matches, either of which may be absent.
func narrow(outer, inner netip.Prefix) netip.Prefix {
	if inner.Bits() > outer.Bits() {
		return inner
	}
	return outer
}

func othersInIPTables(table node.IPTablesSurvey) []other {
	var found []other
	var walk func(rule xtables.Rule, o other, depth int)
	walk = func(rule xtables.Rule, o other, depth int) {
		source, _ := netip.ParsePrefix(rule.Value("-s"))
		destination, _ := netip.ParsePrefix(rule.Value("-d"))
		o.source, o.destination = narrow(o.source, source), narrow(o.destination, destination)
		if spared, err := netip.ParsePrefix(rule.Value("!-s")); err == nil {
			o.notSource = append(slices.Clip(o.notSource), spared)
		}
		o.ipsec = o.ipsec || rule.Value("--pol") == "ipsec"
		target := rule.Target()
		o.trail += " " + target + " " + rule.Value("--comment") + " " + rule.Value("-o", "!-o")
		switch {
		case rule.Value("--mark") != "", strings.HasPrefix(target, iptables.Prefix), depth > deepestJump:
			// Marked packets are the ones that we yield.
		case rule.Value("--src-type") == "LOCAL":
			// The node's own packets, as in Docker's rule for its published ports.
		case target == "MASQUERADE", target == "SNAT", target == "ACCEPT":
			o.accepts = target == "ACCEPT"
			found = append(found, o)
		default:
			for _, inner := range table.NAT[target] {
				if inner.Value("!--mark") != "" && inner.Target() == "RETURN" {
					break
				}
				walk(inner, o, depth+1)
			}
		}
	}
	place := backend.RuleSetOf(table.Backend, table.Family)
	rules := table.NAT["POSTROUTING"]
	ours := slices.IndexFunc(rules, func(r xtables.Rule) bool { return r.Target() == iptables.NodeChain })
	for i, rule := range rules {
		remove := filepath.Base(table.Path) + " -t nat -D POSTROUTING" + shellWords(rule)
		walk(rule, other{where: place.String(), place: place, family: table.Family, priority: srcnat, aheadOfUs: i < ours, remove: remove}, 0)
	}
	return found
}

func shellWords(rule xtables.Rule) string {
	var text strings.Builder
	for _, o := range rule.Options() {
		name, negated := strings.CutPrefix(o.Name, "!")
		if negated {
			text.WriteString(" '!'")
		}
		text.WriteString(" " + quote(name))
		values := strings.Fields(o.Value)
		if name == "--comment" {
			values = []string{o.Value}
		}
		for _, value := range values {
			text.WriteString(" " + quote(value))
		}
	}
	return text.String()
}

func othersInNFTables(readByIPTables []node.IPTablesSurvey) ([]other, error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	chains, err := nft.OtherNATChains(&conn, nftables.Ours())
	if err != nil {
		return nil, err
	}
	var found []other
	for _, base := range chains {
		var family plan.Family
		switch base.Table.Family {
		case unix.NFPROTO_IPV4:
			family = plan.IPv4
		case unix.NFPROTO_IPV6:
			family = plan.IPv6
		}
		if base.Table.Name == "nat" && base.Name == "POSTROUTING" && slices.ContainsFunc(readByIPTables, func(t node.IPTablesSurvey) bool {
			return t.Backend == backend.IPTablesNFT && t.Family == family
		}) {
			continue
		}
		rules, err := base.Table.Rules(&conn, "")
		if err != nil {
			return nil, err
		}
		byChain := map[string][]nft.Rule{}
		for _, rule := range rules {
			byChain[rule.Chain] = append(byChain[rule.Chain], rule)
		}
		where := fmt.Sprintf("nftables table %s, priority %d", base.Table, base.Priority)
		found = append(found, walkNFTables(byChain, base.Name, other{where: where, family: family, priority: base.Priority, trail: base.Table.Name}, 0)...)
	}
	return found, nil
}

func walkNFTables(chains map[string][]nft.Rule, chain string, outer other, depth int) []other {
	var found []other
	for _, rule := range chains[chain] {
		g, o := rule.Gist(), outer
		o.source, o.destination = narrow(o.source, g.Source), narrow(o.destination, g.Destination)
		o.trail, o.ipsec, o.accepts = o.trail+" "+g.Out, o.ipsec || g.IPsec, g.Accepts
		switch {
		case g.Marked && g.Returns:
			return found
		case g.Marked:
		case g.Translates || g.Accepts:
			o.remove = "nft " + quote(fmt.Sprintf("delete rule %s %s handle %d", rule.Table, chain, rule.Handle()))
			found = append(found, o)
		case g.Next != "" && depth < deepestJump:
			found = append(found, walkNFTables(chains, g.Next, o, depth+1)...)
		}
	}
	return found
}

const portmapName = "portmap"

// author names the program that made the rule, as far as that can be told.
func (o other) author() string {
	trail := strings.ToLower(o.trail)
	for _, known := range []struct{ sign, name string }{
		{"cni_hostport", portmapName}, {"cni-hostport", portmapName}, {"cni_plugins_masquerade", "bridge's ipMasq"}, {" cni-", "bridge's ipMasq"},
		{"flannel", "flannel"}, {"ip-masq", "ip-masq-agent"}, {"kind", "kindnet"}, {"docker", "Docker"}, {" br-", "Docker"},
		{"firewalld", "firewalld"}, {"kube", "kube-proxy"},
	} {
		if strings.Contains(trail, known.sign) {
			return known.name
		}
	}
	if o.source.Bits() <= 0 && o.destination.Bits() <= 0 {
		return "a catch-all"
	}
	return "a rule for " + cmp.Or(o.source, o.destination).String()
}

func (o other) covers(addr netip.Addr) bool {
	inFamily := func(p netip.Prefix) bool { return !p.IsValid() || p.Addr().Is4() == addr.Is4() }
	if slices.ContainsFunc(o.notSource, func(p netip.Prefix) bool { return p.Contains(addr) }) {
		return false
	}
	return (o.family == 0 || o.family == plan.FamilyOf(addr)) && inFamily(o.destination) && (!o.source.IsValid() || o.source.Contains(addr))
}
