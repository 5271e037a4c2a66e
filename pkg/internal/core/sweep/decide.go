package sweep

import (
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
)

// judge returns the claims in scope with their verdicts.
func (s *Sweep) judge() []Judged {
	var adding []backend.Claim
	if o := s.ours[s.evidence.Adding.Key]; o != nil {
		for _, addr := range o.addrs {
			for _, port := range append([]backend.HostPort{{}}, s.evidence.Adding.Ports...) {
				adding = append(adding, backend.Claim{Addr: addr, Port: port})
			}
		}
	}
	judged := s.decide(slices.DeleteFunc(slices.Clone(s.evidence.Claims), func(c backend.Claim) bool { return !s.inScope(c, adding) }))
	s.settle(judged)
	return append(judged, s.judgeOrphans(judged)...)
}

// decide is Judge, with the probes that it asks for.
func (s *Sweep) decide(claims []backend.Claim) []Judged {
	s.findRoutes(claims)
	judged, wanted := Judge(claims, s.evidence), map[netip.Addr]int{}
	for _, c := range judged {
		if c.Probes > 0 {
			wanted[c.Addr] = max(wanted[c.Addr], c.Probes)
		}
	}
	if len(wanted) == 0 {
		return judged
	}
	s.probe(wanted)
	// That took a while, and bridge and portmap do not wait for our lock.
	s.look()
	s.findRoutes(claims)
	return Judge(claims, s.evidence)
}

// settle gives each of our attachments one fate, since it goes as a whole.
func (s *Sweep) settle(judged []Judged) {
	doubts, othersKept := map[string]Verdict{}, map[string]bool{}
	for _, c := range judged {
		if !c.Dead && c.Plugin == backend.Ours {
			doubts[c.Object] = c.Verdict
		} else if !c.Dead {
			othersKept[c.Owner.ContainerID] = true
		}
	}
	for i, c := range judged {
		if c.Plugin != backend.Ours {
			continue
		}
		o := s.ours[names.Key(c.Object)]
		doubt, doubted := doubts[c.Object]
		needless := len(o.sets) == 0 && s.unread == nil && s.evidence.Only == "" && !othersKept[c.Owner.ContainerID]
		switch {
		case o.untouchable != nil:
			judged[i].Verdict = kept("%v", o.untouchable)
		case needless && o.record == nil:
			judged[i].Verdict = dead("its record is damaged, and it has no rules")
		case needless && doubted && s.deathOf(o) != "":
			judged[i].Verdict = dead("%s, and it has no rules", s.deathOf(o))
		case doubted:
			judged[i].Verdict = doubt
		case o.hasRecord && len(o.sets) == 0 && s.isBlind():
			judged[i].Verdict = kept("%s, but a table that may hold its rules cannot be read", c.Reason)
		}
	}
}

func (s *Sweep) deathOf(o *attachment) string {
	if o.record.Key() == s.evidence.Adding.Key {
		return ""
	}
	return s.node.Liveness.Death(o.record)
}

// isBlind reports whether some table could not be read.
func (s *Sweep) isBlind() bool { return s.unread != nil || len(s.warnings) > 0 }

// judgeOrphans finds the chains that name no address. An ADD makes such a chain
// before it fills it, and may wait long for a lock between. So a running container's
// stays, and of the others only one that a second look finds unchanged is dead.
func (s *Sweep) judgeOrphans(claims []Judged) (judged []Judged) {
	const secondLook = 500 * time.Millisecond
	e := s.evidence
	suspects := slices.DeleteFunc(slices.Clone(s.orphans), func(c backend.Claim) bool {
		id := c.Owner.ContainerID
		if e.Only != "" || e.Adding.Key != "" {
			return e.Only == "" || id != e.Only
		}
		runs := slices.ContainsFunc(e.Containers, func(r Container) bool { return r.ContainerID == id && r.Death == "" }) ||
			slices.ContainsFunc(claims, func(other Judged) bool { return other.Owner.ContainerID == id && id != "" && !other.Dead })
		return !s.inScope(c, nil) || runs || e.holdsLeasedAddress(id)
	})
	if len(suspects) == 0 {
		return nil
	}
	time.Sleep(secondLook)
	s.node.Kernel.Refresh()
	now, _ := s.node.Others.Read()
	for _, c := range suspects {
		if slices.ContainsFunc(now.Orphans, func(o backend.Claim) bool {
			return o.RuleSet == c.RuleSet && o.Object == c.Object && o.Empty == c.Empty
		}) {
			judged = append(judged, Judged{Claim: c, Verdict: ordered("the chain names no address, and no ADD is filling it")})
		}
	}
	return judged
}
