package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
)

// Other programs' rules are read to choose what to trace, and to word a remedy. A trace judges.

// sender is what is known of some new connections.
type sender struct {
	addr netip.Addr
	// in is the link by which they reach the node.
	in string
	// to and out narrow them to a destination and a link, if set.
	to  netip.Addr
	out string
	// unmarked holds the bits that their mark does not have.
	unmarked uint32
}

// hit is a rule, after the jumps that lead to it.
type hit []backend.OtherRule

func (h hit) rule() backend.OtherRule { return h[len(h)-1] }

// isUnderstood is false too for a rule that asks for a mark, since who sets that is not known.
func (h hit) isUnderstood() bool {
	return !slices.ContainsFunc(h, func(r backend.OtherRule) bool {
		return r.Partial || r.Protocol != 0 || r.Port != 0 || r.Mark.Value != 0
	})
}

// reach returns the rules of a base chain that the connections may meet.
func (s sender) reach(base backend.BaseChain) (hits []hit) {
	if base.Family != 0 && base.Family != plan.FamilyOf(s.addr) {
		return nil
	}
	visited := map[string]bool{}
	var visit func(chain string, way hit)
	visit = func(chain string, way hit) {
		visited[chain] = true
		for _, rule := range base.Rules[chain] {
			if rule.Effect == "" || s.misses(rule) {
				continue
			}
			here := append(slices.Clip(way), rule)
			if rule.Next == "" {
				hits = append(hits, here)
			} else if !visited[rule.Next] {
				visit(rule.Next, here)
			}
			if rule.Effect != backend.Jumps && rule.Effect != backend.Untracks && s.surelyMeets(rule) {
				return
			}
		}
	}
	visit(base.Name, nil)
	return hits
}

func (s sender) misses(r backend.OtherRule) bool {
	otherFamily := r.Version != 0 && plan.Family(r.Version) != plan.FamilyOf(s.addr)
	return r.Never || otherFamily || !isIn(s.addr, r.Source, r.NotSource) || !isNamed(s.in, r.In, r.NotIn) ||
		s.to.IsValid() && !isIn(s.to, r.Destination, r.NotDestination) || s.out != "" && !isNamed(s.out, r.Out, r.NotOut) ||
		r.Mark.Value&s.unmarked != 0 || r.NotMark.Mask != 0 && r.NotMark.Value == 0 && r.NotMark.Mask&^s.unmarked == 0
}

// surelyMeets is for a rule that they do not miss.
func (s sender) surelyMeets(r backend.OtherRule) bool {
	byDestination := r.Destination.IsValid() || r.NotDestination.IsValid()
	byMark := r.Mark.Mask&^s.unmarked != 0 || r.NotMark.Mask != 0 && r.NotMark.Value&s.unmarked == 0
	return hit{r}.isUnderstood() && !byMark && (s.to.IsValid() || !byDestination) && (s.out != "" || r.Out+r.NotOut == "")
}

func isIn(addr netip.Addr, prefix, except netip.Prefix) bool {
	return (!prefix.IsValid() || prefix.Contains(addr)) && !except.Contains(addr)
}

func isNamed(link, pattern, except string) bool {
	fits := func(pattern string) bool {
		start, wild := strings.CutSuffix(pattern, "*")
		return link == pattern || wild && strings.HasPrefix(link, start)
	}
	return (pattern == "" || fits(pattern)) && (except == "" || !fits(except))
}

// isNamedBy reports whether this is the rule that a trace names. The kernel names none in iptables-legacy.
func (h hit) isNamedBy(rule *tracer.Rule, base backend.BaseChain) bool {
	switch {
	case rule == nil || base.RuleSet.Backend == backend.IPTablesLegacy:
		return rule == nil && base.RuleSet.Backend == backend.IPTablesLegacy
	case base.Command == "":
		return rule.Table == base.Table && rule.Handle == h.rule().Number
	}
	chain := base.Name
	if len(h) > 1 {
		chain = h[len(h)-2].Next
	}
	return rule.TableName() == base.Table && rule.Chain == chain && uint64(rule.Number) == h.rule().Number
}

// author names the program that made a rule, as far as the names on the way give it away.
func (h hit) author(base backend.BaseChain) string {
	trail := base.Table
	var named netip.Prefix
	for _, rule := range h {
		trail += " " + rule.Next + " " + rule.Comment + " " + rule.Out + " " + rule.NotOut
		named = cmp.Or(rule.Source, rule.Destination, named)
	}
	for _, known := range []struct{ sign, name string }{
		{"cni_hostport", portmapName}, {"cni-hostport", portmapName}, {"cni_plugins_masquerade", bridgeName}, {" cni-", bridgeName},
		{"flannel", flannelName}, {"ip-masq", agentName}, {"kind", "kindnet"}, {"docker", dockerName}, {" br-", dockerName},
		{"firewalld", "firewalld"}, {"kube", "kube-proxy"}, {" cali", "Calico"},
	} {
		if strings.Contains(strings.ToLower(trail), known.sign) {
			return known.name
		}
	}
	switch {
	case named.Bits() > 0:
		return "a rule for " + named.String()
	case !h.isUnderstood():
		return "a rule"
	}
	return "a catch-all"
}

const (
	portmapName = "portmap"
	bridgeName  = "bridge's ipMasq"
	flannelName = "flannel"
	agentName   = "ip-masq-agent"
	dockerName  = "Docker"
)
