package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// sender is what is known of a container's new connections.
type sender struct {
	addr netip.Addr
	// in is the link by which they reach the node.
	in string
	// out, if set, narrows them to those that leave by this link for to, or with no to for the world at large.
	out string
	to  netip.Addr
	// unmarked holds the bits that their mark does not have.
	unmarked uint32
}

// match is how a rule's tests come out, the least hopeful last.
type match uint8

const (
	matchesAll match = iota
	// matchesSome is by their destination or their way out.
	matchesSome
	notUnderstood
	matchesNone
)

// hit is a rule that may settle a sender's connections in its base chain.
type hit struct {
	// path holds the jumps that lead to the rule, and then the rule.
	path  []backend.OtherRule
	match match
	// preceded is set if an earlier rule may take connections from it, and it is not known which.
	preceded bool
}

func (h hit) isUnderstood() bool { return h.match != notUnderstood && !h.preceded }

func (h hit) rule() backend.OtherRule { return h.path[len(h.path)-1] }

// walk returns a base chain's hits in order, and whether any connection may meet its policy.
func (s sender) walk(base backend.BaseChain) (hits []hit, meetsPolicy bool) {
	if base.Family != 0 && base.Family != plan.FamilyOf(s.addr) {
		return nil, false
	}
	if !s.to.IsValid() {
		s.to = anywhere(s.addr)
	}
	w := walker{sender: s, chains: base.Rules, steps: mostSteps}
	settled := w.chain(base.Name, hit{})
	return w.hits, !settled
}

// Chains that many others jump to could otherwise take for ever.
const mostSteps = 200_000

type walker struct {
	sender
	chains map[string][]backend.OtherRule
	hits   []hit
	steps  int
	// mayHaveLeft is set after an ACCEPT that was not understood, which ends more than its own chain.
	mayHaveLeft bool
}

// chain reports whether it settles every connection that enters it.
func (w *walker) chain(name string, way hit) (settled bool) {
	someReturned := false
	for i := range w.chains[name] {
		rule := &w.chains[name][i]
		own := w.test(rule)
		if w.steps--; own == matchesNone || rule.Effect == "" {
			continue
		}
		here := hit{append(slices.Clip(way.path), *rule), max(way.match, own), way.preceded || w.mayHaveLeft}
		ends := rule.Effect != backend.Returns && rule.Effect != backend.Untracks
		switch {
		case rule.Effect == backend.Returns:
		case rule.Next == "":
			w.hits = append(w.hits, here)
			leaves := rule.Effect == backend.Accepts || rule.Effect == backend.Delegates
			w.mayHaveLeft = w.mayHaveLeft || leaves && !here.isUnderstood()
		case w.steps > 0:
			ends = w.chain(rule.Next, here)
		default:
			here.path[len(here.path)-1].Effect, here.match = backend.Delegates, notUnderstood
			w.hits, ends = append(w.hits, here), false
		}
		returns := rule.Effect == backend.Returns || rule.Effect == backend.GoesTo
		if own == matchesAll && (ends || returns) {
			return ends && !someReturned
		}
		someReturned = someReturned || returns
		way.preceded = way.preceded || returns && own == notUnderstood
	}
	return false
}

func (s sender) test(r *backend.OtherRule) match {
	otherFamily := r.Version != 0 && plan.Family(r.Version) != plan.FamilyOf(s.addr)
	switch {
	case r.Never || otherFamily || !isIn(s.addr, r.Source, r.NotSource) || !isNamed(s.in, r.In, r.NotIn):
		return matchesNone
	case s.out != "" && (!isIn(s.to, r.Destination, r.NotDestination) || !isNamed(s.out, r.Out, r.NotOut)):
		return matchesNone
	case s.lacks(r.Mark) || r.NotMark.Mask != 0 && s.has(r.NotMark):
		return matchesNone
	case r.Partial || r.Protocol != 0 || r.Port != 0 || !s.has(r.Mark) || r.NotMark.Mask != 0 && !s.lacks(r.NotMark):
		return notUnderstood
	case s.out == "" && (r.Destination.IsValid() || r.NotDestination.IsValid() || r.Out+r.NotOut != ""):
		return matchesSome
	}
	return matchesAll
}

// has and lacks report whether the mark surely has a value, or surely has not.
func (s sender) has(b backend.Bits) bool   { return b.Value == 0 && b.Mask&^s.unmarked == 0 }
func (s sender) lacks(b backend.Bits) bool { return b.Value&s.unmarked != 0 }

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

// author names the program that made a rule, as far as the names on the way give it away.
func (h hit) author(base backend.BaseChain) string {
	trail := base.Table
	var named netip.Prefix
	for _, rule := range h.path {
		trail += " " + rule.Next + " " + rule.Comment + " " + rule.Out + " " + rule.NotOut
		named = cmp.Or(rule.Source, rule.Destination, named)
	}
	for _, known := range []struct{ sign, name string }{
		{"cni_hostport", portmapName}, {"cni-hostport", portmapName}, {"cni_plugins_masquerade", bridgeName}, {" cni-", bridgeName},
		{"flannel", flannelName}, {"ip-masq", agentName}, {"kind", "kindnet"}, {"docker", "Docker"}, {" br-", "Docker"},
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
)
