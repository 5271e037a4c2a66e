package doctor

import (
	"fmt"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
)

const (
	rivalsCheck  = "masqueraders"
	inOtherTable = "is in another NAT table, and beats our exemptions whenever that was loaded after ours"
)

func (e *exam) checkRivals() {
	for _, err := range e.Kernel.Unread {
		e.add(Warning, rivalsCheck, err.Error()+"; a trace shows what they do", "# "+e.command("trace CONTAINER DEST"))
	}
	for _, base := range e.chainsAt(backend.SourceNAT) {
		e.judgeRivals(base)
	}
	all := slices.Concat(e.outings...)
	if i := slices.IndexFunc(all, func(o outing) bool { return o.First.SNAT != nil && !o.First.SNAT.Ours }); i >= 0 {
		e.add(OK, rivalsCheck, "another rule takes the connections that no setting names: "+all[i].First.SNAT.String(), "")
	}
	if len(e.members) == 0 {
		e.otherwise(rivalsCheck, "not checked: there is no container to trace from")
	}
	e.otherwise(rivalsCheck, "no other rule comes before our exemptions")
}

func (e *exam) chainsAt(stage backend.Stage) []backend.BaseChain {
	return slices.DeleteFunc(slices.Clone(e.Kernel.Chains), func(b backend.BaseChain) bool { return b.Stage != stage })
}

func translations(s sender, base backend.BaseChain) []hit {
	return slices.DeleteFunc(s.reach(base), func(h hit) bool {
		translating := []backend.Effect{backend.Masquerades, backend.SNATs, backend.NetMaps, backend.Delegates}
		return !slices.Contains(translating, h.rule().Effect) || h.author(base) == portmapName
	})
}

func subjectOf(h hit, base backend.BaseChain) string {
	return fmt.Sprintf("%s (%s) ", h.author(base), base.Where)
}

// judgeRivals traces the exempt connections that a chain may take.
func (e *exam) judgeRivals(base backend.BaseChain) {
	stakes := e.stakesIn(base)
	if stakes == nil {
		return
	}
	traces := make([]traced, len(stakes))
	sideBySide(len(stakes), func(i int) { traces[i] = e.roundTrip(stakes[i].member, stakes[i].flowTo(stakes[i].to)) })
	spared := 0
	for i, s := range stakes {
		if h := s.takenBy(base, traces[i].First); h != nil {
			e.reportTaken(base, s, h, traces[i])
			return
		}
		if s.allows(traces[i].First.Source.Addr()) {
			spared++
		}
	}
	s, h := stakes[0], stakes[0].hits[0]
	subject, again := subjectOf(h, base), e.traceTo(s.addr, s.to)
	switch byLoadOrder := s.orderOf(base, h) == dependsOnLoadOrder && h.isUnderstood(); {
	case byLoadOrder && e.Kernel.NFTablesFault == "":
		e.add(Warning, rivalsCheck, subject+inOtherTable+"; backend nftables always wins, for the containers that start on it",
			e.writePolicy(s.record.Network, backendFile, "backend: nftables"))
	case byLoadOrder:
		e.add(Warning, rivalsCheck, subject+inOtherTable, again)
	case spared > 0:
		e.add(OK, rivalsCheck, fmt.Sprintf("%smay come before our rules, but spares what they exempt in a sample of %s", subject, count(spared, "destination")), "")
	case s.orderOf(base, h) == winsUntilSync:
		e.add(Warning, rivalsCheck, subject+"was put ahead of our jump, and may beat our exemptions", e.command("sync"))
	default:
		e.add(Warning, rivalsCheck, subject+"may come before our exemptions, and no trace could tell; trace an exempt destination", again)
	}
}

func (e *exam) reportTaken(base backend.BaseChain, s stake, h hit, t traced) {
	what := "beats our exemptions"
	advice, remedy := e.adviceOn(base, s, h)
	switch s.orderOf(base, h) {
	case dependsOnLoadOrder:
		what = inOtherTable + ", as it is now, while backend nftables always wins"
	case winsUntilSync:
		what, advice, remedy = "was put ahead of our jump, and beats our exemptions", "", e.command("sync")
	default:
	}
	e.add(Fault, rivalsCheck, fmt.Sprintf("%s%s: a trace to %s is seen as %s%s", subjectOf(h, base), what, s.to, t.First.Source.Addr(), advice), remedy)
}

// adviceOn deletes only the rules that translate: a jump's chain may have other work.
func (e *exam) adviceOn(base backend.BaseChain, s stake, culprit hit) (advice, remedy string) {
	author := culprit.author(base)
	removals, needed := e.removalsOf(base, author)
	remove := strings.Join(removals, "\n")
	switch {
	case !culprit.isUnderstood():
		return ". Make it spare the exempt ranges", e.traceTo(s.addr, s.to)
	case needed || author == dockerName:
		return ". Other connections rely on it, so make it spare the exempt ranges", e.traceTo(s.addr, s.to)
	case author == bridgeName && s.record.Wrapped:
		return ". It belongs to allocations that are older than the wrapper; replace them, or remove it", remove
	case author == bridgeName:
		return `. Set "ipMasq": false for new containers; for the running ones, run`, remove
	case author == agentName:
		return ". Delete its DaemonSet, and then", remove
	case author == flannelName:
		return `. Run flanneld without --ip-masq, set "ipMasq": false in its delegate, and then`, remove
	}
	return ". If nothing else relies on it, remove it", remove
}

// removalsOf returns the commands that delete an author's rules for our containers, and whether some sender would lose its source with them.
func (e *exam) removalsOf(base backend.BaseChain, author string) (removals []string, needed bool) {
	for _, m := range e.members {
		for _, h := range translations(m.sender, base) {
			if h.author(base) == author && h.isUnderstood() {
				removals = appendNew(removals, h.rule().Remove)
				yields := !m.policy.Masquerade || m.addr.Is6() && !m.policy.EnableIPv6
				needed = needed || yields || h.rule().Effect != backend.Masquerades
			}
		}
	}
	for _, s := range slices.Concat(e.outsiders, e.translated) {
		needed = needed || slices.ContainsFunc(translations(s, base), func(h hit) bool { return slices.Contains(removals, h.rule().Remove) })
	}
	return removals, needed
}
