package sweep

import (
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/rules/backend"
)

// judge returns the claims in scope with their verdicts, having probed where
// the judge asks for it.
func (g *gathering) judge() []Judged {
	judged := g.verdicts()
	wanted := map[netip.Addr]int{}
	for _, c := range judged {
		if c.Probes > 0 {
			wanted[c.Addr] = max(wanted[c.Addr], c.Probes)
		}
	}
	if len(wanted) > 0 {
		g.probe(wanted)
		// That took a while, and bridge and portmap do not wait for our lock.
		g.look()
		judged = g.verdicts()
	}
	g.settle(judged)
	return append(judged, g.judgeOrphans(judged)...)
}

func (g *gathering) verdicts() (judged []Judged) {
	var adding []backend.Claim
	if o := g.ours[g.evidence.Adding.Key]; o != nil {
		for _, addr := range o.addrs {
			for _, port := range append([]backend.HostPort{{}}, g.evidence.Adding.Ports...) {
				adding = append(adding, backend.Claim{Addr: addr, Port: port})
			}
		}
	}
	f := index(g.claims, g.evidence)
	for _, c := range g.claims {
		if g.inScope(c, adding) {
			judged = append(judged, Judged{c, f.judge(c), len(f.holders[c.Addr])})
		}
	}
	return judged
}

// leaseGrace is longer than any ADD, which may take its lease before it makes a veth.
const leaseGrace = 10 * time.Minute

// settle gives each of our attachments one fate, since it goes as a whole, and
// spares young leases.
func (g *gathering) settle(judged []Judged) {
	doubts, othersKept := map[string]Verdict{}, map[string]bool{}
	for i, c := range judged {
		switch {
		case c.Plugin == backend.Ours && !c.Dead:
			doubts[c.Object] = c.Verdict
		case c.Plugin == backend.HostLocal && c.Dead:
			if lease, err := hostlocal.Store(c.Object).Lease(c.Addr); err != nil || time.Since(lease.Written) < leaseGrace {
				judged[i].Verdict = Verdict{Reason: c.Reason + ", but the lease is not ten minutes old", Young: true}
			}
		case c.Plugin != backend.HostLocal && !c.Dead:
			othersKept[c.Owner.ContainerID] = true
		}
	}
	for i, c := range judged {
		if c.Plugin != backend.Ours {
			continue
		}
		o := g.ours[names.Key(c.Object)]
		doubt, doubted := doubts[c.Object]
		needless := len(o.sets) == 0 && g.unread == nil && g.evidence.Only == "" && !othersKept[c.Owner.ContainerID]
		switch {
		case o.untouchable != nil:
			judged[i].Verdict = kept("%v", o.untouchable)
		case needless && o.record == nil:
			judged[i].Verdict = dead("its record is damaged, and it has no rules")
		case needless && doubted && g.deathOf(o) != "":
			judged[i].Verdict = dead("%s, and it has no rules", g.deathOf(o))
		case doubted:
			judged[i].Verdict = doubt
		case o.hasRecord && len(o.sets) == 0 && g.isBlind():
			judged[i].Verdict = kept("%s, but a table that may hold its rules cannot be read", c.Reason)
		}
	}
}

func (g *gathering) deathOf(o *attachment) string {
	if o.record.Key() == g.evidence.Adding.Key {
		return ""
	}
	return g.session.Liveness.Death(o.record)
}

// isBlind reports whether some table could not be read.
func (g *gathering) isBlind() bool { return g.unread != nil || len(g.warnings) > 0 }

// judgeOrphans finds the chains that name no address. An ADD makes such a chain
// before it fills it, so only one that a second look finds unchanged is dead.
func (g *gathering) judgeOrphans(claims []Judged) (judged []Judged) {
	const secondLook = 500 * time.Millisecond
	e := g.evidence
	suspects := slices.DeleteFunc(slices.Clone(g.orphans), func(c backend.Claim) bool {
		id := c.Owner.ContainerID
		if e.Only != "" || e.Adding.Key != "" {
			return e.Only == "" || id != e.Only
		}
		runs := slices.ContainsFunc(e.Containers, func(r Container) bool { return r.ContainerID == id && r.Death == "" }) ||
			slices.ContainsFunc(claims, func(other Judged) bool { return other.Owner.ContainerID == id && id != "" && !other.Dead })
		return !g.inScope(c, nil) || runs && !c.Empty
	})
	if len(suspects) == 0 {
		return nil
	}
	time.Sleep(secondLook)
	g.session.Kernel.Refresh()
	now, _ := g.session.Kernel.Others().Read()
	for _, c := range suspects {
		if slices.ContainsFunc(now.Orphans, func(o backend.Claim) bool {
			return o.RuleSet == c.RuleSet && o.Object == c.Object && o.Empty == c.Empty
		}) {
			judged = append(judged, Judged{Claim: c, Verdict: ordered("the chain names no address, and no ADD is filling it")})
		}
	}
	return judged
}
