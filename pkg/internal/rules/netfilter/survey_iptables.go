package netfilter

import (
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/xtables"
)

// surveyListing adds what one iptables program listed.
func surveyListing(s *backend.Survey, program backend.Program, tables map[string]xtables.Listed) {
	set := backend.RuleSetOf(program.Backend, program.Family)
	for _, base := range []backend.BaseChain{
		{Table: "raw", Name: "PREROUTING", Stage: backend.BeforeConntrack},
		{Table: "filter", Name: "FORWARD", Stage: backend.Closed},
		{Table: "nat", Name: "POSTROUTING", Stage: backend.SourceNAT, Priority: backend.SourceNATPriority},
	} {
		table := tables[base.Table]
		if policy := table.Policies[base.Name]; policy == "" || base.Stage == backend.Closed && policy != "DROP" {
			continue
		}
		base.Where, base.RuleSet, base.Family, base.Command = set.String(), set, set.Family, filepath.Base(program.Path)
		base.Rules = map[string][]backend.OtherRule{}
		readChain(base, table.Chains, base.Name)
		s.Chains = append(s.Chains, base)
	}
	for chain, rules := range tables["nat"].Chains {
		s.KubeProxy = s.KubeProxy || chain == "KUBE-SERVICES"
		if !strings.HasPrefix(chain, "CNI-") {
			s.DNATTargets = append(s.DNATTargets, dnatTargets(rules)...)
		}
	}
}

func dnatTargets(rules []xtables.Rule) (targets []netip.Addr) {
	for _, rule := range rules {
		_, to, _ := strings.Cut(string(rule), "-j DNAT --to-destination ")
		to, _, _ = strings.Cut(to, " ")
		if end, err := netip.ParseAddrPort(to); err == nil {
			targets = append(targets, end.Addr())
		} else if addr, err := netip.ParseAddr(to); err == nil {
			targets = append(targets, addr)
		}
	}
	return targets
}

// readChain adds a chain, and those that it leads to, to the base chain's rules.
func readChain(base backend.BaseChain, chains xtables.Chains, name string) {
	if _, read := base.Rules[name]; read {
		return
	}
	base.Rules[name] = nil
	ours := slices.IndexFunc(chains[name], func(r xtables.Rule) bool { return r.Target() == iptables.NodeChain })
	for i, text := range chains[name] {
		if strings.HasPrefix(text.Target(), iptables.Prefix) {
			continue
		}
		rule := readRule(text, chains)
		rule.AheadOfUs, rule.Number = i < ours, uint64(i+1)
		rule.Remove = base.Command + " -t " + base.Table + " -D " + words.Quote(name) + shellWords(text)
		base.Rules[name] = append(base.Rules[name], rule)
		if rule.Next != "" {
			readChain(base, chains, rule.Next)
		}
	}
}

func readRule(text xtables.Rule, chains xtables.Chains) (rule backend.OtherRule) {
	options := text.Options()
	for i, o := range options {
		if o.Name != "-j" && o.Name != "-g" {
			rule.Partial = !readMatch(&rule, o) || rule.Partial
			continue
		}
		_, isChain := chains[o.Value]
		switch {
		case o.Name == "-g":
			rule.Effect, rule.Next = nft.GoesTo, o.Value
		case isChain:
			rule.Effect, rule.Next = nft.Jumps, o.Value
		case o.Value == "CT" && slices.Contains(options[i:], xtables.Option{Name: "--notrack"}):
			rule.Effect = nft.Untracks
		default:
			rule.Effect = nft.EffectOfTarget(o.Value)
		}
		break // the rest is the target's
	}
	return rule
}

// readMatch reports whether it understood the option.
func readMatch(rule *backend.OtherRule, o xtables.Option) bool {
	name, negated := strings.CutPrefix(o.Name, "!")
	prefix, _ := netip.ParsePrefix(o.Value)
	link := o.Value
	if start, wild := strings.CutSuffix(link, "+"); wild {
		link = start + "*"
	}
	switch name {
	case "-m":
		return slices.Contains([]string{"comment", "mark", "conntrack", "state", "addrtype"}, o.Value)
	case "-s":
		return nft.SetMatch(&rule.Source, &rule.NotSource, prefix, negated)
	case "-d":
		return nft.SetMatch(&rule.Destination, &rule.NotDestination, prefix, negated)
	case "-i":
		return nft.SetMatch(&rule.In, &rule.NotIn, link, negated)
	case "-o":
		return nft.SetMatch(&rule.Out, &rule.NotOut, link, negated)
	case "--mark":
		bits := nft.Bits{Mask: math.MaxUint32}
		read, _ := fmt.Sscanf(o.Value, "%v/%v", &bits.Value, &bits.Mask) // the mask may be left out
		return read > 0 && nft.SetMatch(&rule.Mark, &rule.NotMark, bits, negated)
	case "--ctstate", "--state":
		rule.Never = rule.Never || slices.Contains(strings.Split(o.Value, ","), "NEW") == negated
	case "--src-type", "--dst-type":
		rule.Never = rule.Never || o.Value == "LOCAL" && !negated
		return o.Value == "LOCAL"
	case "--comment":
		rule.Comment = o.Value
	default:
		return false
	}
	return true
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
