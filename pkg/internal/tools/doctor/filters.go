package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/tracer"
)

const filterCheck = "filter"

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
		switch effect := h.rule().Effect; {
		case effect == backend.Accepts && h.isUnderstood():
			return b, false
		case effect == backend.Accepts, effect == backend.Delegates:
			b.doubtful = true
		case h.match != notUnderstood && (effect == backend.Drops || effect == backend.Rejects):
			return blockage{by: &h, doubtful: b.doubtful || h.preceded}, true
		}
	}
	return b, meetsPolicy && base.Drops
}

// checkFilters finds a forward chain that lets no connection out.
func (e *exam) checkFilters() {
	for _, base := range e.chainsAt(backend.Forwarding) {
		var certain, doubtful []member
		for _, m := range e.members {
			if b, found := blockageIn(base, e.leaving(m)); found && b.doubtful {
				doubtful = append(doubtful, m)
			} else if found {
				certain = append(certain, m)
			}
		}
		if certain != nil {
			e.reportBlocked(base, certain, fmt.Sprintf("no rule lets %s out", certain[0].addr))
			continue
		}
		dropped := slices.DeleteFunc(onePerSubnet(doubtful), func(m member) bool { return !e.dropsProbe(base, m) })
		if len(dropped) > 0 {
			e.reportBlocked(base, dropped, fmt.Sprintf("a trace from %s to %s is dropped", dropped[0].addr, anywhere(dropped[0].addr)))
		} else if doubtful != nil {
			e.add(OK, filterCheck, fmt.Sprintf("not judged: chain %s (%s) drops what it does not accept, by matches that doctor cannot read; ip-masq trace shows what passes",
				base.Name, base.Where), "")
		}
	}
	e.otherwise(filterCheck, "no forward chain drops all that a container sends out")
}

// dropsProbe reports whether a trace ends in a chain's table.
func (e *exam) dropsProbe(base backend.BaseChain, m member) bool {
	j := e.probe(m, anywhere(m.addr))
	return j != nil && (j.Dropped != nil || j.Reached == tracer.Forward) && isOf(j.Dropped, base)
}

func (e *exam) reportBlocked(base backend.BaseChain, all []member, proof string) {
	const advice = "; unless that is meant, accept the containers' traffic"
	chain := fmt.Sprintf("chain %s (%s)", base.Name, base.Where)
	first, _ := blockageIn(base, e.leaving(all[0]))
	switch {
	case first.by == nil:
		e.add(Warning, filterCheck, fmt.Sprintf("the policy of %s is to drop, and %s%s", chain, proof, advice), admit(base, nil, all))
	case first.by.isAimed():
		e.add(Warning, filterCheck, fmt.Sprintf("a rule in %s drops what %s sends out, which may be meant", chain, all[0].addr), e.traceFrom(all[0].addr))
	default:
		e.add(Warning, filterCheck, fmt.Sprintf("%s drops or rejects what it has not accepted, and %s%s", chain, proof, advice), admit(base, &first.by.path[0], all))
	}
}

// isAimed reports whether a rule picks its senders, and so is no catch-all.
func (h hit) isAimed() bool {
	return slices.ContainsFunc(h.path, func(r backend.OtherRule) bool {
		return r.Source.IsValid() || r.NotSource.IsValid() || r.In+r.NotIn != ""
	})
}

// admit returns the commands that accept containers' connections, their replies
// and their host ports. The new rules go just before the one that drops, or last,
// so that every other rule holds as before.
func admit(base backend.BaseChain, before *backend.OtherRule, all []member) string {
	var lines []string
	for _, m := range all {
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

// iptablesPlace and nftPlace start the command for a rule before another, or with nil for the last.
func iptablesPlace(base backend.BaseChain, before *backend.OtherRule) string {
	if before == nil {
		return fmt.Sprintf("%s -t %s -A %s", base.Command, base.Table, base.Name)
	}
	return fmt.Sprintf("%s -t %s -I %s %d", base.Command, base.Table, base.Name, before.Number)
}

func nftPlace(base backend.BaseChain, before *backend.OtherRule) string {
	if before == nil {
		return fmt.Sprintf("add rule %s %s", base.Table, base.Name)
	}
	return fmt.Sprintf("insert rule %s %s position %d", base.Table, base.Name, before.Number)
}

func iptablesAdmissions(base backend.BaseChain, before *backend.OtherRule, subnet netip.Prefix) []string {
	start := iptablesPlace(base, before)
	return []string{
		fmt.Sprintf("%s -s %s -j ACCEPT", start, subnet),
		fmt.Sprintf("%s -d %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT", start, subnet),
	}
}

func nftAdmissions(base backend.BaseChain, before *backend.OtherRule, subnet netip.Prefix) (commands []string) {
	start, ip := nftPlace(base, before), "ip"
	if subnet.Addr().Is6() {
		ip = "ip6"
	}
	for _, match := range []string{"saddr %s", "daddr %s ct state established,related", "daddr %s ct status dnat"} {
		commands = append(commands, "nft "+words.Quote(fmt.Sprintf("%s %s %s accept", start, ip, fmt.Sprintf(match, subnet))))
	}
	return commands
}
