package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/policy"
)

const rivalsCheck = "masqueraders"

// outcome is how another masquerader fares against our exemptions, worst last.
type outcome int

const (
	loses outcome = iota
	// spares means that it comes first, but takes nothing that is exempt.
	spares
	dependsOnLoadOrder
	winsUntilSync
	wins
)

// rival is the rules of one author in one table.
type rival struct {
	author, where string
	understood    bool
	outcome       outcome
	// worst is a container that has that outcome.
	worst    member
	removals []string
	// needed is set if some container would lose its source address with the rules.
	needed bool
}

func (e *exam) checkRivals() {
	for _, err := range e.Kernel.Unread {
		e.add(Warning, rivalsCheck, err.Error(), e.command("gc --dry-run"))
	}
	for _, base := range e.chainsAt(backend.SourceNAT) {
		for _, r := range e.rivalsIn(base) {
			e.reportRival(r)
		}
	}
	e.otherwise(rivalsCheck, "no other rule masquerades our containers' connections, but for those that we yield")
}

func (e *exam) chainsAt(stage backend.Stage) []backend.BaseChain {
	return slices.DeleteFunc(slices.Clone(e.Kernel.Chains), func(b backend.BaseChain) bool { return b.Stage != stage })
}

func translations(s sender, base backend.BaseChain) []hit {
	hits, _ := s.walk(base)
	return slices.DeleteFunc(hits, func(h hit) bool {
		translating := []backend.Effect{backend.Masquerades, backend.SNATs, backend.NetMaps, backend.Delegates}
		return !slices.Contains(translating, h.rule().Effect) || h.author(base) == portmapName
	})
}

func (e *exam) rivalsIn(base backend.BaseChain) (rivals []*rival) {
	othersNeed := map[string]bool{}
	for _, s := range e.outsiders {
		for _, h := range translations(s, base) {
			othersNeed[h.rule().Remove] = true
		}
	}
	for _, m := range e.members {
		for _, h := range translations(m.sender, base) {
			author, understood := h.author(base), h.match != notUnderstood
			i := slices.IndexFunc(rivals, func(r *rival) bool { return r.author == author && r.understood == understood })
			if i < 0 {
				i, rivals = len(rivals), append(rivals, &rival{author: author, where: base.Where, understood: understood, worst: m})
			}
			r, result := rivals[i], m.against(base, h)
			if result > r.outcome {
				r.outcome, r.worst = result, m
			}
			yields := !m.policy.Masquerade || m.addr.Is6() && !m.policy.EnableIPv6
			r.needed = r.needed || yields || othersNeed[h.rule().Remove] || h.rule().Effect != backend.Masquerades
			r.removals = appendNew(r.removals, h.rule().Remove)
		}
	}
	return rivals
}

func (m member) against(base backend.BaseChain, h hit) outcome {
	result := m.orderOf(base, h)
	if result != loses && !m.mayLoseTo(h) {
		return spares
	}
	return result
}

func (m member) orderOf(base backend.BaseChain, h hit) outcome {
	const ourNFTPriority = backend.SourceNATPriority - 20
	family := plan.FamilyOf(m.addr)
	sameTable := base.RuleSet == backend.RuleSetOf(m.record.Backend, family)
	switch {
	case m.record.Backend == backend.NFTables && base.Priority > ourNFTPriority:
		return loses
	case m.record.Backend == backend.NFTables:
		return wins
	case sameTable && h.path[0].AheadOfUs:
		return winsUntilSync
	case sameTable:
		return loses
	case base.Priority < backend.SourceNATPriority, m.record.Missing(family).NETMAP:
		return wins
	case base.Priority == backend.SourceNATPriority:
		return dependsOnLoadOrder
	}
	return loses
}

// mayLoseTo reports whether a hit takes any destination that the policy exempts, or has an snat for.
func (m member) mayLoseTo(h hit) bool {
	var taken netipx.IPSetBuilder
	for _, r := range slices.Concat(m.policy.Request.Keep, m.policy.Workload.Keep, m.policy.Network.Keep) {
		taken.AddPrefix(r.Prefix)
	}
	for _, prefix := range m.policy.BuiltIn(m.record.Subject()) {
		if !prefix.Addr().IsLinkLocalUnicast() {
			taken.AddPrefix(prefix)
		}
	}
	for _, entry := range m.policy.SNAT {
		for _, prefix := range m.destinationsOf(entry) {
			taken.AddPrefix(prefix)
		}
	}
	out := h.narrow(&taken, m.addr)
	set, _ := taken.IPSet() // every prefix is valid
	const mostLookups = 32
	ranges := set.Ranges()
	return len(ranges) > mostLookups || slices.ContainsFunc(ranges, func(r netipx.IPRange) bool {
		return out == nil || passes(out, explain.OutInterface(m.addr, r.From())) || passes(out, explain.OutInterface(m.addr, r.To()))
	})
}

func (m member) destinationsOf(entry policy.SNAT) []netip.Prefix {
	switch {
	case entry.To.Is4() != m.addr.Is4():
		return nil
	case len(entry.Destinations) == 0:
		return []netip.Prefix{netip.PrefixFrom(m.addr, 0).Masked()}
	}
	return entry.Destinations
}

// narrow leaves those destinations that reach the rule, and returns its tests of the way out.
func (h hit) narrow(destinations *netipx.IPSetBuilder, from netip.Addr) (out []backend.NameTest) {
	keepOnly := func(prefix netip.Prefix) {
		var only netipx.IPSetBuilder
		only.AddPrefix(prefix)
		set, _ := only.IPSet()
		destinations.Intersect(set)
	}
	keepOnly(netip.PrefixFrom(from, 0).Masked())
	for _, prefix := range h.spared {
		destinations.RemovePrefix(prefix)
	}
	for _, rule := range h.path {
		out = append(out, rule.Out...)
		for _, t := range rule.Destinations {
			if t.Negated {
				destinations.RemovePrefix(t.Prefix)
			} else {
				keepOnly(t.Prefix)
			}
		}
	}
	return out
}

func (e *exam) reportRival(r *rival) {
	subject := fmt.Sprintf("%s (%s) ", r.author, r.where)
	advice, remedy := e.adviceOn(r)
	switch {
	case !r.understood && r.outcome <= spares:
		e.add(OK, rivalsCheck, "not judged: "+subject+"may translate by a match that doctor cannot read. It cannot take what is exempt; ip-masq trace shows what it does take", "")
	case !r.understood:
		e.add(Warning, rivalsCheck, subject+"may come before our exemptions, and has a match that doctor cannot read; trace an exempt destination", e.traceFrom(r.worst.addr))
	case r.outcome == spares:
		e.add(OK, rivalsCheck, subject+"may come before our rules, but spares what they exempt", "")
	case r.outcome == loses && r.needed:
		e.add(OK, rivalsCheck, subject+"also translates: our exemptions win, and other connections rely on it", "")
	case r.outcome == loses:
		e.add(Warning, rivalsCheck, subject+"also masquerades: our exemptions win, and it takes the flows that no setting names"+advice, remedy)
	case r.outcome == dependsOnLoadOrder:
		e.add(Fault, rivalsCheck, subject+"is in another NAT table, and beats our exemptions whenever that was loaded after ours; backend nftables always wins"+advice, remedy)
	case r.outcome == winsUntilSync:
		e.add(Fault, rivalsCheck, subject+"was put ahead of our jump, and beats our exemptions", e.command("sync"))
	default:
		e.add(Fault, rivalsCheck, subject+"beats our exemptions"+advice, remedy)
	}
}

// adviceOn deletes only the rules that translate: a jump's chain may have other work.
func (e *exam) adviceOn(r *rival) (advice, remedy string) {
	remove := strings.Join(r.removals, "\n")
	switch record := r.worst.record; {
	case r.author == bridgeName && record.Wrapped && r.outcome == loses:
		return ". It is of allocations that are older than the wrapper, and goes when they stop", "# nomad alloc stop " + words.Quote(oneLine(record.ContainerID))
	case r.author == bridgeName && r.outcome == loses:
		// Its rules are those containers' way out after an uninstall.
		return `. Set "ipMasq": false for new containers; the running ones lose it when they stop`, e.editConflistOf(record.Network)
	case r.needed:
		return ". Other connections rely on it, so make it spare the exempt ranges", e.traceFrom(r.worst.addr)
	case r.author == bridgeName && record.Wrapped:
		return ". It is of allocations that are older than the wrapper; replace them, or remove it", remove
	case r.author == bridgeName:
		return `. Set "ipMasq": false for new containers, and for the running ones`, remove
	case r.author == agentName:
		return ". Delete its DaemonSet, and then", remove
	case r.author == flannelName:
		return `. Run flanneld without --ip-masq, set "ipMasq": false in its delegate, and then`, remove
	}
	return ". If nothing else relies on it, remove it", remove
}
