package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const rivalsCheck = "masqueraders"

// rival is the rules of one author in one table.
type rival struct {
	author, where string
	understood    bool
	outcome       outcome
	// worst is a container that has that outcome, as for the destination witness.
	worst    member
	witness  netip.Addr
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
				i, rivals = len(rivals), append(rivals, &rival{author: author, where: base.Where, understood: understood, worst: m})
			}
			r := rivals[i]
			r.weigh(m, base, h)
			yields := !m.policy.Masquerade || m.addr.Is6() && !m.policy.EnableIPv6
			r.needed = r.needed || yields || othersNeed[h.rule().Remove] || h.rule().Effect != backend.Masquerades
			r.removals = appendNew(r.removals, h.rule().Remove)
		}
	}
	return rivals
}

// weigh keeps the worst outcome. It looks at destinations, which is slow, only where they can matter.
func (r *rival) weigh(m member, base backend.BaseChain, h hit) {
	order := m.orderOf(base, h)
	if order <= r.outcome {
		return
	}
	if witness, takes := m.lossTo(base, h); takes {
		r.outcome, r.worst, r.witness = order, m, witness
	} else if !m.bindsAhead(base) {
		r.outcome = max(r.outcome, spares)
	}
}

func (e *exam) reportRival(r *rival) {
	subject := fmt.Sprintf("%s (%s) ", r.author, r.where)
	switch {
	case r.outcome > spares:
		e.reportThreat(subject, r)
	case !r.understood:
		e.add(OK, rivalsCheck, "not judged: "+subject+"may translate by a match that doctor cannot read. It cannot take what is exempt; ip-masq trace shows what it does take", "")
	case r.outcome == spares:
		e.add(OK, rivalsCheck, subject+"may come before our rules, but spares what they exempt", "")
	case r.needed:
		e.add(OK, rivalsCheck, subject+"also translates: our exemptions win, and other connections rely on it", "")
	default:
		e.add(OK, rivalsCheck, subject+"also masquerades: our exemptions win, and it takes the flows that no setting names", "")
	}
}

// reportThreat is for a rule that may come before ours. Where one can be sent, a packet decides.
func (e *exam) reportThreat(subject string, r *rival) {
	story := e.probe(r.worst.addr, r.witness)
	tells := story != nil && story.Outcome == trace.Left && (story.Expected.Verdict == policy.Keep || story.Expected.Verdict == policy.FixedSource)
	held, broken := tells && story.Agrees, tells && !story.Agrees
	advice, remedy := e.adviceOn(r)
	again := e.traceTo(r.worst.addr, r.witness)
	const unread = "may come before our exemptions, by a match that doctor cannot read"
	const inOtherTable = "is in another NAT table, and beats our exemptions whenever that was loaded after ours"
	switch {
	case !r.understood && held:
		e.add(OK, rivalsCheck, fmt.Sprintf("not judged: %s%s. It spared a trace to %s; ip-masq trace shows what it does take", subject, unread, r.witness), "")
	case !r.understood && broken:
		e.add(Fault, rivalsCheck, fmt.Sprintf("%s%s, and a trace to %s is seen as %s", subject, unread, r.witness, story.SeenAs), again)
	case !r.understood:
		e.add(Warning, rivalsCheck, subject+unread+"; trace an exempt destination", again)
	case r.outcome == dependsOnLoadOrder && broken:
		e.add(Fault, rivalsCheck, subject+inOtherTable+", as it is now; backend nftables always wins"+advice, remedy)
	case r.outcome == dependsOnLoadOrder && e.Kernel.NFTablesFault == "":
		e.add(Warning, rivalsCheck, subject+inOtherTable+"; backend nftables always wins, for the containers that start on it",
			e.writePolicy(r.worst.record.Network, backendFile, "backend: nftables"))
	case r.outcome == dependsOnLoadOrder:
		e.add(Warning, rivalsCheck, subject+inOtherTable, again)
	case held:
		e.add(Warning, rivalsCheck, fmt.Sprintf("%scomes before our exemptions, although it spared a trace to %s; trace the others", subject, r.witness), again)
	case r.outcome == winsUntilSync:
		e.add(Fault, rivalsCheck, subject+"was put ahead of our jump, and beats our exemptions", e.command("sync"))
	default:
		e.add(Fault, rivalsCheck, subject+"beats our exemptions"+advice, remedy)
	}
}

// adviceOn deletes only the rules that translate: a jump's chain may have other work.
func (e *exam) adviceOn(r *rival) (advice, remedy string) {
	remove := strings.Join(r.removals, "\n")
	switch {
	case r.needed:
		return ". Other connections rely on it, so make it spare the exempt ranges", e.traceTo(r.worst.addr, r.witness)
	case r.author == bridgeName && r.worst.record.Wrapped:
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
