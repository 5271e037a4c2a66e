package sweep

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

// Verdict is the judgement on one claim. The zero value is for a container
// that is plainly alive, and not worth a word.
type Verdict struct {
	Dead   bool
	Reason string
	// Ordered is set if it is dead by someone's word, whoever has its address.
	Ordered bool
	// Probes is how often the address must be asked before there is a verdict.
	Probes int
}

func dead(format string, args ...any) Verdict {
	return Verdict{Dead: true, Reason: fmt.Sprintf(format, args...)}
}

func kept(format string, args ...any) Verdict { return Verdict{Reason: fmt.Sprintf(format, args...)} }

func ordered(reason string) Verdict { return Verdict{Dead: true, Ordered: true, Reason: reason} }

// Judge is pure: all that it knows of the node is in the evidence.
func Judge(claims []backend.Claim, e Evidence) []Judged {
	f := index(e)
	judged := make([]Judged, len(claims))
	for i, c := range claims {
		judged[i] = Judged{c, f.judge(c), len(f.holders[c.Addr])}
	}
	return judged
}

func (f facts) judge(c backend.Claim) Verdict {
	own := f.recordOf(c)
	switch {
	case f.Only != "" && c.Owner.ContainerID == f.Only:
		return ordered("it was named with --container")
	case f.Only != "":
		return Verdict{}
	case c.Plugin == backend.HostLocal:
		return f.judgeLease(c)
	case f.HasValid && c.Owner.Network == f.Network && !c.IDIsCut && !f.isListed(c):
		return ordered("the runtime's GC call does not list it as in use")
	case c.Plugin == backend.Ours && own.Deleted:
		return ordered(own.Death)
	case !c.Addr.IsValid():
		return Verdict{Dead: own.Death != "", Reason: own.Death}
	case own.Adding && f.isDroppedPort(c, own):
		return ordered(fmt.Sprintf("its container has been added again without port %d", c.Port.Port))
	case own.isWitness() && len(f.holders[c.Addr]) > 1:
		return kept("%d namespaces hold %s", len(f.holders[c.Addr]), c.Addr)
	case own.isWitness(), own.InFlux && own.Death == "":
		return Verdict{}
	case f.censusSpeaks(c):
		return f.byCensus(c, own)
	}
	return f.withoutCensus(c, own, "it cannot be seen from here whether a namespace holds "+c.Addr.String())
}

// isDroppedPort reports a port that this ADD's ID and address had before, and
// have no more. A runtime that sends no ports may have left them to portmap's
// own entry, so then it takes a dead record to show that there was a before.
func (f facts) isDroppedPort(c backend.Claim, own Container) bool {
	hadDied := func(r Container) bool { return r.Attachment == own.Attachment && r.Death != "" }
	isUnasked := c.Port.Port != 0 && f.Adding.KnowsPorts && !slices.ContainsFunc(f.Adding.Ports, c.Port.LeadsLike)
	return isUnasked && (len(f.Adding.Ports) > 0 || slices.ContainsFunc(f.byAddress[c.Addr], hadDied))
}

func (f facts) byCensus(c backend.Claim, own Container) Verdict {
	holders, blank := f.holders[c.Addr], f.blankVethFor(c)
	homes := f.homesOf(c)
	if slices.ContainsFunc(homes, func(h Container) bool { return slices.Contains(holders, f.namespaceOf(h)) }) {
		return Verdict{}
	}
	// Only this ADD is sure to be the ID's latest. Another holder, or a blank
	// veth, may be the ID come back while its old namespace lingers.
	isLatest := slices.ContainsFunc(homes, func(h Container) bool { return h.Adding })
	mayHaveReturned := len(holders) > 0 && !f.leasedToAnother(c) || len(holders) == 0 && blank != ""
	if len(homes) > 0 && !slices.ContainsFunc(homes, f.mayHide) && (isLatest || !mayHaveReturned) {
		return dead("its container is now in a namespace that does not hold %s", c.Addr)
	}
	switch {
	case len(holders) > 0:
		return f.judgeHeld(c, own)
	case blank != "":
		return f.withoutCensus(c, own, fmt.Sprintf("%s may be in use behind %s, whose other end shows no address", c.Addr, blank))
	}
	return f.unlessAnswering(c, 1, "no namespace holds "+c.Addr.String())
}

func (f facts) judgeHeld(c backend.Claim, own Container) Verdict {
	holders, others := f.holders[c.Addr], f.otherWitnesses(c)
	isAnothers := func(n links.Namespace) bool {
		return slices.ContainsFunc(others, func(o Container) bool { return f.namespaceOf(o) == n })
	}
	heir := f.heirByLease(c)
	switch {
	case !slices.ContainsFunc(holders, func(n links.Namespace) bool { return !isAnothers(n) }):
		return dead("its address %s was given to %s", c.Addr, others[0].ContainerID)
	case len(holders) > 1:
		return kept("%d namespaces hold %s", len(holders), c.Addr)
	case heir != "" && (own.ContainerID == "" || own.Death != "") && f.blankVethFor(c) == "":
		return dead("its address %s was given to %s, who has the lease", c.Addr, heir)
	case own.Death != "":
		return kept("%s, but a namespace holds %s", own.Death, c.Addr)
	case len(f.claimants[c.Addr]) > 1 || f.leasedToAnother(c) || own.ContainerID == "" && !f.isLeased(c):
		return kept("a namespace holds %s, and nothing proves whose it is", c.Addr)
	}
	return Verdict{}
}

// withoutCensus is for old kernels, networks with no veths, and blank veths.
func (f facts) withoutCensus(c backend.Claim, own Container, doubt string) Verdict {
	if others := f.otherWitnesses(c); len(others) > 0 {
		return dead("its address %s was given to %s", c.Addr, others[0].ContainerID)
	}
	suspicion, homes := own.Death, f.homesOf(c)
	switch {
	case own.Death != "" && slices.ContainsFunc(homes, func(h Container) bool { return h.Adding && h.Attachment == own.Attachment }):
		return dead("its interface has been added again without %s", c.Addr)
	case suspicion != "":
	case f.lacksLease(c):
		suspicion = "host-local has no lease of " + c.Addr.String() + " for it"
	case own.ContainerID != "":
		return kept("its record names no veth, and %s", doubt)
	case slices.ContainsFunc(homes, func(h Container) bool { return within(h.Addresses, c.Addr) }) && !f.isLeased(c):
		suspicion = "its container now has another address than " + c.Addr.String()
	default:
		return kept("it has no record, and %s", doubt)
	}
	if heir := f.heirByLease(c); heir != "" {
		return dead("%s, and %s has the lease", suspicion, heir)
	}
	// A live container can miss a probe, behind a full queue for one.
	const severalProbes = 3
	return f.unlessAnswering(c, severalProbes, suspicion)
}

func (f facts) unlessAnswering(c backend.Claim, probes int, proof string) Verdict {
	answers, asked := f.Answers[c.Addr]
	switch {
	case f.HasValid && f.isListed(c):
		return kept("%s, but the runtime's GC call lists it as in use", proof)
	case !asked:
		return Verdict{Reason: proof + ", but it has not been probed", Probes: probes}
	case answers:
		return kept("%s, but %s still answers", proof, c.Addr)
	}
	return dead("%s", proof)
}

// judgeLease accepts one proof alone: that the address is vacant.
func (f facts) judgeLease(c backend.Claim) Verdict {
	if !f.censusSpeaks(c) || len(f.holders[c.Addr]) > 0 {
		return Verdict{}
	}
	if blank := f.blankVethFor(c); blank != "" {
		return kept("%s may be in use behind %s, whose other end shows no address", c.Addr, blank)
	}
	return f.unlessAnswering(c, 1, "no namespace holds "+c.Addr.String())
}

func (f facts) isListed(c backend.Claim) bool {
	return slices.ContainsFunc(f.Valid, func(a names.Attachment) bool {
		return a.ContainerID == c.Owner.ContainerID && (c.Plugin != backend.Ours || a.IfName == c.Owner.IfName)
	})
}
