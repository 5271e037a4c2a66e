package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
)

const rivalsCheck = "masqueraders"

// rival is the rules of one author in one table.
type rival struct {
	author     string
	understood bool
	// ahead holds the containers for which its rules may come before ours.
	ahead []member
	// named holds the destinations that its rules name.
	named    []netip.Prefix
	removals []string
	// needed is set if some sender would lose its source address with the rules.
	needed bool
}

func (e *exam) checkRivals() {
	for _, err := range e.Kernel.Unread {
		e.add(Warning, rivalsCheck, err.Error()+"; a trace shows what they do", "# "+e.command("trace CONTAINER DEST"))
	}
	for _, base := range e.chainsAt(backend.SourceNAT) {
		for _, r := range e.rivalsIn(base) {
			e.reportRival(base, r)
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
	for _, s := range slices.Concat(e.outsiders, e.translated) {
		for _, h := range translations(s, base) {
			othersNeed[h.rule().Remove] = true
		}
	}
	for _, m := range e.members {
		for _, h := range translations(m.sender, base) {
			author, understood := h.author(base), h.isUnderstood()
			i := slices.IndexFunc(rivals, func(r *rival) bool { return r.author == author && r.understood == understood })
			if i < 0 {
				i, rivals = len(rivals), append(rivals, &rival{author: author, understood: understood})
			}
			r := rivals[i]
			r.meet(m, base, h)
			yields := !m.policy.Masquerade || m.addr.Is6() && !m.policy.EnableIPv6
			r.needed = r.needed || yields || othersNeed[h.rule().Remove] || h.rule().Effect != backend.Masquerades
			r.removals = appendNew(r.removals, h.rule().Remove)
		}
	}
	return rivals
}

func (r *rival) meet(m member, base backend.BaseChain, h hit) {
	if m.orderOf(base, h) == loses {
		return
	}
	if r.ahead == nil || r.ahead[len(r.ahead)-1].addr != m.addr {
		r.ahead = append(r.ahead, m)
	}
	for _, rule := range h.path {
		if rule.Destination.IsValid() {
			r.named = appendNew(r.named, rule.Destination)
		}
	}
}

func (e *exam) reportRival(base backend.BaseChain, r *rival) {
	subject := fmt.Sprintf("%s (%s) ", r.author, base.Where)
	worst, tried := e.try(base, r)
	switch {
	case worst.to.IsValid():
		e.reportThreat(subject, r, worst)
	case tried > 0:
		e.add(OK, rivalsCheck, fmt.Sprintf("%smay come before our rules, but spares what they exempt in a sample of %s", subject, count(tried, "destination")), "")
	case !r.understood:
		e.add(OK, rivalsCheck, "not judged: "+subject+"may translate by a match that doctor cannot read; ip-masq trace shows what it takes", "")
	case slices.ContainsFunc(r.ahead, func(m member) bool { return !m.bindsAhead(base) }):
		e.add(OK, rivalsCheck, "not judged: "+subject+"may come before our rules, and doctor found no exempt destination to try", "")
	case r.needed:
		e.add(OK, rivalsCheck, subject+"also translates: our exemptions win, and other connections rely on it", "")
	default:
		e.add(OK, rivalsCheck, subject+"also masquerades: our exemptions win, and it takes the flows that no setting names", "")
	}
}

// reportThreat is for a rule that may take an exempt connection. Where one could be sent, a packet has decided.
func (e *exam) reportThreat(subject string, r *rival, s stake) {
	held := s.seen == s.due
	advice, remedy := e.adviceOn(r, s)
	again := e.traceTo(s.addr, s.to)
	const unread = "may come before our exemptions, by a match that doctor cannot read"
	const inOtherTable = "is in another NAT table, and beats our exemptions whenever that was loaded after ours"
	switch {
	case !s.certain && held:
		e.add(OK, rivalsCheck, fmt.Sprintf("not judged: %s%s. It spared a trace to %s; ip-masq trace shows what it does take", subject, unread, s.to), "")
	case !s.certain && s.isLost():
		e.add(Fault, rivalsCheck, fmt.Sprintf("%s%s, and a trace to %s is seen as %s", subject, unread, s.to, s.seen), again)
	case !s.certain:
		e.add(Warning, rivalsCheck, subject+unread+"; trace an exempt destination", again)
	case s.order == dependsOnLoadOrder && s.isLost():
		e.add(Fault, rivalsCheck, subject+inOtherTable+", as it is now; backend nftables always wins"+advice, remedy)
	case s.order == dependsOnLoadOrder && e.Kernel.NFTablesFault == "":
		e.add(Warning, rivalsCheck, subject+inOtherTable+"; backend nftables always wins, for the containers that start on it",
			e.writePolicy(s.record.Network, backendFile, "backend: nftables"))
	case s.order == dependsOnLoadOrder:
		e.add(Warning, rivalsCheck, subject+inOtherTable, again)
	case held:
		e.add(Warning, rivalsCheck, fmt.Sprintf("%scomes before our exemptions, although it spared a trace to %s; trace the others", subject, s.to), again)
	case s.order == winsUntilSync:
		e.add(Fault, rivalsCheck, subject+"was put ahead of our jump, and beats our exemptions", e.command("sync"))
	default:
		e.add(Fault, rivalsCheck, subject+"beats our exemptions"+advice, remedy)
	}
}

// adviceOn deletes only the rules that translate: a jump's chain may have other work.
func (e *exam) adviceOn(r *rival, s stake) (advice, remedy string) {
	remove := strings.Join(r.removals, "\n")
	switch {
	case r.needed:
		return ". Other connections rely on it, so make it spare the exempt ranges", e.traceTo(s.addr, s.to)
	case r.author == bridgeName && s.record.Wrapped:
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
