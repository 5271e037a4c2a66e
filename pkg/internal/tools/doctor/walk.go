package doctor

import (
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
	// out, if set, narrows them to those that leave by this link for a
	// destination that no rule names.
	out string
	// to, if set, is their destination instead.
	to netip.Addr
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
	path []backend.OtherRule
	// spared holds the destinations that earlier rules keep from it.
	spared []netip.Prefix
	match  match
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
	// accepted narrows all that follows an ACCEPT, which ends more than its own chain.
	accepted hit
}

// chain reports whether it settles every connection that enters it.
func (w *walker) chain(name string, way hit) (settled bool) {
	someReturned := false
	for _, rule := range w.chains[name] {
		own := w.test(rule)
		if w.steps--; own == matchesNone || rule.Effect == "" {
			continue
		}
		here := hit{path: append(slices.Clip(way.path), rule), spared: way.spared, match: max(way.match, own), preceded: way.preceded}
		ends := rule.Effect != backend.Returns && rule.Effect != backend.Untracks
		switch {
		case rule.Effect == backend.Returns:
		case rule.Next == "":
			w.add(here)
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
		if returns {
			someReturned, way = true, way.past(rule, own)
		}
	}
	return false
}

func (w *walker) add(h hit) {
	alone := h
	h.spared, h.preceded = slices.Concat(h.spared, w.accepted.spared), h.preceded || w.accepted.preceded
	w.hits = append(w.hits, h)
	if effect := h.rule().Effect; effect != backend.Accepts && effect != backend.Delegates {
		return
	}
	narrowed := func(jump backend.OtherRule) bool { return w.test(jump) != matchesAll }
	if !alone.isUnderstood() || slices.ContainsFunc(h.path[:len(h.path)-1], narrowed) {
		w.accepted.preceded = true
	} else {
		w.accepted = w.accepted.past(h.rule(), h.match)
	}
}

// past narrows the rest of a chain by a rule that takes some connections out of it.
func (h hit) past(rule backend.OtherRule, own match) hit {
	byDestinationAlone := own == matchesSome && len(rule.Destinations) == 1 && !rule.Destinations[0].Negated && rule.Out == nil && !rule.IPsec
	if byDestinationAlone {
		h.spared = append(slices.Clip(h.spared), rule.Destinations[0].Prefix)
	} else {
		h.preceded = true
	}
	return h
}

func (s sender) test(rule backend.OtherRule) match {
	missesSource := func(t backend.PrefixTest) bool { return t.Prefix.Contains(s.addr) == t.Negated }
	otherFamily := rule.Family != 0 && rule.Family != plan.FamilyOf(s.addr)
	if rule.Never || otherFamily || slices.ContainsFunc(rule.Sources, missesSource) || !passes(rule.In, s.in) {
		return matchesNone
	}
	m := max(s.testWayOut(rule), s.testMarks(rule.Marks))
	if rule.Opaque {
		return max(m, notUnderstood)
	}
	return m
}

func (s sender) testWayOut(rule backend.OtherRule) match {
	isForOthers := slices.ContainsFunc(rule.Destinations, func(t backend.PrefixTest) bool {
		if s.to.IsValid() {
			return t.Prefix.Contains(s.to) == t.Negated
		}
		return !t.Negated && t.Prefix.Bits() > 0
	})
	switch {
	case s.out == "" && (rule.Destinations != nil || rule.Out != nil || rule.IPsec):
		return matchesSome
	case s.out != "" && (isForOthers || rule.IPsec || !passes(rule.Out, s.out)):
		return matchesNone
	}
	return matchesAll
}

func (s sender) testMarks(tests []backend.MarkTest) (m match) {
	for _, t := range tests {
		neverEqual, alwaysEqual := t.Value&s.unmarked != 0, t.Value == 0 && t.Mask&^s.unmarked == 0
		switch {
		case !neverEqual && !alwaysEqual:
			m = notUnderstood
		case alwaysEqual == t.Negated:
			return matchesNone
		}
	}
	return m
}

func passes(tests []backend.NameTest, link string) bool {
	return !slices.ContainsFunc(tests, func(t backend.NameTest) bool {
		return (t.Name == link || t.Wild && strings.HasPrefix(link, t.Name)) == t.Negated
	})
}

// author names the program that made a rule, as far as the names on the way give it away.
func (h hit) author(base backend.BaseChain) string {
	trail := base.Table
	var named netip.Prefix
	for _, rule := range h.path {
		trail += " " + rule.Next + " " + rule.Comment
		for _, t := range rule.Out {
			trail += " " + t.Name
		}
		for _, t := range slices.Concat(rule.Destinations, rule.Sources) {
			if !t.Negated && t.Prefix.Bits() > 0 {
				named = t.Prefix
			}
		}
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
	case named.IsValid():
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
