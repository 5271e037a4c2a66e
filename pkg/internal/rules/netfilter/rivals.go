package netfilter

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

const deepestJump = 16

// narrow returns the tighter of two matches, either of which may be absent.
func narrow(outer, inner netip.Prefix) netip.Prefix {
	if inner.Bits() > outer.Bits() {
		return inner
	}
	return outer
}

func rivalsInIPTables(program backend.Program, nat xtables.Chains) []backend.Rival {
	var found []backend.Rival
	var walk func(rule xtables.Rule, o backend.Rival, depth int)
	walk = func(rule xtables.Rule, o backend.Rival, depth int) {
		source, _ := netip.ParsePrefix(rule.Value("-s"))
		destination, _ := netip.ParsePrefix(rule.Value("-d"))
		o.Source, o.Destination = narrow(o.Source, source), narrow(o.Destination, destination)
		if spared, err := netip.ParsePrefix(rule.Value("!-s")); err == nil {
			o.NotSource = append(slices.Clip(o.NotSource), spared)
		}
		o.IPsec = o.IPsec || rule.Value("--pol") == "ipsec"
		target := rule.Target()
		o.Trail += " " + target + " " + rule.Value("--comment") + " " + rule.Value("-o", "!-o")
		switch {
		case rule.Value("--mark") != "", strings.HasPrefix(target, iptables.Prefix), depth > deepestJump:
			// Marked packets are the ones that we yield.
		case rule.Value("--src-type") == "LOCAL":
			// The node's own packets, as in Docker's rule for its published ports.
		case target == "MASQUERADE", target == "SNAT", target == "ACCEPT":
			o.Accepts = target == "ACCEPT"
			found = append(found, o)
		default:
			for _, inner := range nat[target] {
				if inner.Value("!--mark") != "" && inner.Target() == "RETURN" {
					break
				}
				walk(inner, o, depth+1)
			}
		}
	}
	set := backend.RuleSetOf(program.Backend, program.Family)
	rules := nat["POSTROUTING"]
	ours := slices.IndexFunc(rules, func(r xtables.Rule) bool { return r.Target() == iptables.NodeChain })
	for i, rule := range rules {
		remove := filepath.Base(program.Path) + " -t nat -D POSTROUTING" + shellWords(rule)
		walk(rule, backend.Rival{Where: set.String(), RuleSet: set, Family: program.Family, Priority: backend.SourceNATPriority, AheadOfUs: i < ours, Remove: remove}, 0)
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
		text.WriteString(" " + words.Quote(name))
		values := strings.Fields(o.Value)
		if name == "--comment" {
			values = []string{o.Value}
		}
		for _, value := range values {
			text.WriteString(" " + words.Quote(value))
		}
	}
	return text.String()
}

// rivalsInNFTables passes over the tables that iptables has saved.
func rivalsInNFTables(conn *nfnetlink.Conn, saved []backend.RuleSet) ([]backend.Rival, error) {
	chains, err := nft.OtherNATChains(conn, nftables.Ours())
	if err != nil {
		return nil, err
	}
	var found []backend.Rival
	for _, base := range chains {
		var family plan.Family
		switch base.Table.Family {
		case unix.NFPROTO_IPV4:
			family = plan.IPv4
		case unix.NFPROTO_IPV6:
			family = plan.IPv6
		}
		if base.Table.Name == "nat" && base.Name == "POSTROUTING" && slices.Contains(saved, backend.RuleSetOf(backend.IPTablesNFT, family)) {
			continue
		}
		rules, err := base.Table.Rules(conn, "")
		if err != nil {
			return nil, err
		}
		byChain := map[string][]nft.Rule{}
		for _, rule := range rules {
			byChain[rule.Chain] = append(byChain[rule.Chain], rule)
		}
		where := fmt.Sprintf("nftables table %s, priority %d", base.Table, base.Priority)
		found = append(found, walkNFTables(byChain, base.Name, backend.Rival{Where: where, Family: family, Priority: base.Priority, Trail: base.Table.Name}, 0)...)
	}
	return found, nil
}

func walkNFTables(chains map[string][]nft.Rule, chain string, outer backend.Rival, depth int) []backend.Rival {
	var found []backend.Rival
	for _, rule := range chains[chain] {
		g, o := rule.Gist(), outer
		o.Source, o.Destination = narrow(o.Source, g.Source), narrow(o.Destination, g.Destination)
		o.Trail, o.IPsec, o.Accepts = o.Trail+" "+g.Out, o.IPsec || g.IPsec, g.Accepts
		switch {
		case g.Marked && g.Returns:
			return found
		case g.Marked:
		case g.Translates || g.Accepts:
			o.Remove = "nft " + words.Quote(fmt.Sprintf("delete rule %s %s handle %d", rule.Table, chain, rule.Handle()))
			found = append(found, o)
		case g.Next != "" && depth < deepestJump:
			found = append(found, walkNFTables(chains, g.Next, o, depth+1)...)
		}
	}
	return found
}
