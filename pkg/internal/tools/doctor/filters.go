package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/backend"
)

// blockage is what a forward chain does to a container's way out.
type blockage struct {
	// by is nil for the chain's policy.
	by *hit
	// doubtful is set if a rule that was not understood may let it through first.
	doubtful bool
}

func blockageIn(base backend.BaseChain, s sender) (b blockage, found bool) {
	hits, meetsPolicy := s.walk(base)
	for _, h := range hits {
		drops := h.rule().Effect == backend.Drops || h.rule().Effect == backend.Rejects
		switch {
		case h.match == notUnderstood:
			b.doubtful = b.doubtful || !drops
		case drops:
			b.by = &h
			return b, true
		case h.rule().Effect == backend.Delegates:
			b.doubtful = true
		case h.rule().Effect == backend.Accepts:
			return b, false
		}
	}
	return b, meetsPolicy && base.Drops
}

// checkFilters finds a forward chain that lets no connection out.
func (e *exam) checkFilters() {
	const check = "filter"
	for _, base := range e.chainsAt(backend.Forwarding) {
		var blocked []member
		var first blockage
		doubtful := false
		for _, m := range e.members {
			b, found := blockageIn(base, e.leaving(m))
			doubtful = doubtful || found && b.doubtful
			if found && !b.doubtful {
				if blocked = append(blocked, m); len(blocked) == 1 {
					first = b
				}
			}
		}
		chain := fmt.Sprintf("chain %s (%s)", base.Name, base.Where)
		switch {
		case blocked == nil && doubtful:
			e.add(OK, check, "not judged: "+chain+" drops what it does not accept, by matches that doctor cannot read; ip-masq trace shows what passes", "")
		case blocked == nil:
		case first.by == nil:
			e.add(Warning, check, fmt.Sprintf("the policy of %s is to drop, and no rule lets %s out; accept the containers' traffic", chain, blocked[0].addr), admit(base, nil, blocked))
		case first.by.isAimed():
			e.add(Warning, check, fmt.Sprintf("a rule in %s drops all that %s sends out, which may be meant", chain, blocked[0].addr), e.traceFrom(blocked[0].addr))
		default:
			e.add(Warning, check, fmt.Sprintf("%s drops or rejects what it has not accepted, and no rule lets %s out; accept the containers' traffic", chain, blocked[0].addr),
				admit(base, &first.by.path[0], blocked))
		}
	}
	e.otherwise(check, "no forward chain shuts a container in")
}

// isAimed reports whether a rule picks its senders, and so is no catch-all.
func (h hit) isAimed() bool {
	return slices.ContainsFunc(h.path, func(r backend.OtherRule) bool { return r.Sources != nil || r.In != nil })
}

// admit returns the commands that accept containers' connections, their replies
// and their host ports. The new rules go just before the one that drops, or last,
// so that every other rule holds as before.
func admit(base backend.BaseChain, before *backend.OtherRule, blocked []member) string {
	var lines []string
	for _, m := range blocked {
		rules := nftAdmissions(base, before, m.subnet)
		if base.Command != "" {
			rules = iptablesAdmissions(base, before, m.subnet)
		}
		for _, rule := range rules {
			lines = appendNew(lines, rule)
		}
	}
	return strings.Join(lines, "\n")
}

func iptablesAdmissions(base backend.BaseChain, before *backend.OtherRule, subnet netip.Prefix) []string {
	start := fmt.Sprintf("%s -t %s -A %s", base.Command, base.Table, base.Name)
	if before != nil {
		start = fmt.Sprintf("%s -t %s -I %s %d", base.Command, base.Table, base.Name, before.Number)
	}
	return []string{
		fmt.Sprintf("%s -s %s -j ACCEPT", start, subnet),
		fmt.Sprintf("%s -d %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT", start, subnet),
	}
}

func nftAdmissions(base backend.BaseChain, before *backend.OtherRule, subnet netip.Prefix) (commands []string) {
	start, ip := fmt.Sprintf("add rule %s %s", base.Table, base.Name), "ip"
	if before != nil {
		start = fmt.Sprintf("insert rule %s %s position %d", base.Table, base.Name, before.Number)
	}
	if subnet.Addr().Is6() {
		ip = "ip6"
	}
	for _, match := range []string{"saddr %s", "daddr %s ct state established,related", "daddr %s ct status dnat"} {
		commands = append(commands, "nft "+words.Quote(fmt.Sprintf("%s %s %s accept", start, ip, fmt.Sprintf(match, subnet))))
	}
	return commands
}

// checkTracking finds the rules that keep containers out of conntrack, and so out of NAT.
func (e *exam) checkTracking() {
	const check = "tracking"
	for _, base := range e.chainsAt(backend.BeforeConntrack) {
		var removals []string
		var example netip.Addr
		doubtful := false
		for _, m := range e.members {
			hits, _ := e.leaving(m).walk(base)
			for _, h := range hits {
				switch {
				case h.rule().Effect != backend.Untracks:
				case h.match == notUnderstood:
					doubtful = true
				case m.policy.Masquerade:
					removals, example = appendNew(removals, h.rule().Remove), m.addr
				}
			}
		}
		if removals != nil {
			e.add(Warning, check, fmt.Sprintf("a NOTRACK rule (%s) keeps %s out of conntrack, so nothing can masquerade it; turn that off in the program that made the rule, and then",
				base.Where, example), strings.Join(removals, "\n"))
		} else if doubtful {
			e.add(OK, check, fmt.Sprintf("not judged: a NOTRACK rule (%s) has a match that doctor cannot read; ip-masq trace shows whether it takes a connection", base.Where), "")
		}
	}
	e.otherwise(check, "no NOTRACK rule keeps a container from being masqueraded")
}
