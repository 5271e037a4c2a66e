package sweep

import (
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// These say what is to go, in the order in which it must: other plugins' rules first,
// and our records last, since those are their proof. Each goes by the verdicts as they stand.

// Whose picks our claims, or those of other plugins.
type Whose bool

// The two sides.
const Ours, Others Whose = true, false

func (s *Sweep) deadOf(whose Whose) (dead []*Judged) {
	for i := range s.judged {
		if c := &s.judged[i]; c.Dead && Whose(c.Plugin == backend.Ours) == whose {
			dead = append(dead, c)
		}
	}
	return dead
}

// Unfinished takes back the verdicts on claims whose removal failed.
func (s *Sweep) Unfinished(whose Whose) {
	for _, c := range s.deadOf(whose) {
		c.Verdict = kept("%s, but the removal did not finish", c.Reason)
	}
}

// DeadClaims returns other plugins'. Those in forwards are of an ID that is between
// portmap's ADD and ours: their chain must stay, so that its own ADD can complete it.
func (s *Sweep) DeadClaims() (whole, forwards []backend.Claim) {
	f := index(s.evidence)
	for _, c := range s.deadOf(Others) {
		if c.Plugin == backend.Portmap && c.RuleSet == backend.SkipsPorts() && f.isReturning(c.Claim) {
			forwards = append(forwards, c.Claim)
		} else {
			whole = append(whole, c.Claim)
		}
	}
	return whole, forwards
}

// Returned looks again once DeadClaims are gone, and gives those that must be put back.
// A container that came back meanwhile has found its rules there, and so has not made them.
func (s *Sweep) Returned() (returned []backend.Claim) {
	removed := slices.DeleteFunc(s.deadOf(Others), func(c *Judged) bool { return c.Ordered })
	before := index(s.evidence)
	s.look()
	after := index(s.evidence)
	unseen := map[netip.Addr]int{}
	for _, c := range removed {
		if !after.censusSpeaks(c.Claim) && len(after.otherWitnesses(c.Claim)) == 0 {
			unseen[c.Addr] = 1
		}
	}
	s.probe(unseen)
	for _, c := range removed {
		isNew := func(n links.Namespace) bool { return !slices.Contains(before.holders[c.Addr], n) }
		_, wasSilent := before.Answers[c.Addr]
		hasReturned := slices.ContainsFunc(after.holders[c.Addr], isNew) || wasSilent && c.Holders == 0 && after.Answers[c.Addr]
		if hasReturned && !after.leasedToAnother(c.Claim) {
			c.Verdict = kept("%s, but the address is in use again, so the rules were put back", c.Reason)
			returned = append(returned, c.Claim)
		}
	}
	return returned
}

// DeadRules returns our dead attachments, and the rule sets that hold them or leftovers of ours.
func (s *Sweep) DeadRules() (keys []names.Key, sets []backend.RuleSet) {
	sets = s.leftovers
	for _, c := range s.deadOf(Ours) {
		keys = append(keys, names.Key(c.Object))
		for _, set := range s.ours[names.Key(c.Object)].sets {
			sets = appendNew(sets, set)
		}
	}
	return keys, sets
}

// DeadFlows picks the flows that go with the dead. It is nil if there can be none.
func (s *Sweep) DeadFlows() func(conntrack.Flow) bool {
	f := index(s.evidence)
	free, misdirected := map[netip.Addr]bool{}, map[netip.AddrPort]bool{}
	for _, c := range slices.Concat(s.deadOf(Others), s.deadOf(Ours)) {
		stays := c.Plugin != backend.Ours && f.recordOf(c.Claim).isWitness()
		isUnheld := c.Ordered && !stays || len(f.holders[c.Addr]) == 0 && !f.Answers[c.Addr]
		if isUnheld && len(f.otherWitnesses(c.Claim)) == 0 && !f.leasedToAnother(c.Claim) {
			free[c.Addr] = true
		} else if c.Port.Protocol == policy.UDP {
			// It would stay with the address's new owner for as long as packets come.
			misdirected[netip.AddrPortFrom(c.Addr, c.Port.Port)] = true
		}
	}
	if len(free)+len(misdirected) == 0 {
		return nil
	}
	return func(flow conntrack.Flow) bool {
		server := netip.AddrPortFrom(flow.Reply.Source.Addr(), flow.Original.Destination.Port())
		return free[flow.Original.Source.Addr()] || free[server.Addr()] || flow.Protocol == policy.UDP && flow.DNATed && misdirected[server]
	}
}

// DeadRecords leaves out a record for as long as it may be evidence about a claim that stays.
func (s *Sweep) DeadRecords() (removals []records.Removal) {
	if s.unread != nil {
		return nil
	}
	inDoubt := map[netip.Addr][]string{}
	for _, c := range s.judged {
		if !c.Dead && c.Reason != "" {
			inDoubt[c.Addr] = append(inDoubt[c.Addr], c.Owner.ContainerID)
		}
	}
	gone := map[names.Key]bool{}
	for _, c := range s.deadOf(Ours) {
		key := names.Key(c.Object)
		o := s.ours[key]
		isEvidence := s.isBlind() || slices.ContainsFunc(o.addrs, func(addr netip.Addr) bool { return slices.Contains(inDoubt[addr], c.Owner.ContainerID) })
		if !gone[key] && (!isEvidence || o.record == nil || s.deathOf(o) == "") {
			gone[key] = true
			removals = append(removals, records.Removal{Key: key, Addrs: o.addrs, Swept: o.record})
		}
	}
	return removals
}

// Covered reports whether all of a network's claims were read and judged.
func (s *Sweep) Covered(network string) bool {
	return (s.evidence.Network == "" || s.evidence.Network == network) && s.evidence.Only == "" && !s.isBlind()
}

// Unsettled returns a network's addresses whose next owner could inherit a host
// port unawares, and whether the next call should sweep again.
func (s *Sweep) Unsettled(n records.Network) (watched []netip.Addr, due bool) {
	f := index(s.evidence)
	for _, c := range s.judged {
		if c.Dead || c.Plugin != backend.Portmap || c.Owner.Network != n.Name && !within(n.Subnets, c.Addr) {
			continue
		}
		if o := s.ours[f.recordOf(c.Claim).Key()]; o == nil || !s.tellsOfPorts(o.record) || c.Reason != "" {
			watched = appendNew(watched, c.Addr)
		}
		// The blank veth that saved it is most likely an ADD's, which can finish the job.
		if c.Reason != "" && c.Holders == 0 && slices.ContainsFunc(s.judged, func(o Judged) bool { return !o.Dead && o.Ref != c.Ref && o.Clashes(c.Claim) }) {
			due = true
		}
	}
	return watched, due
}

// tellsOfPorts reports whether a record's DEL will have its addresses watched,
// and its ports are this container's, not those of an earlier one with its ID.
func (s *Sweep) tellsOfPorts(r *records.Record) bool {
	return r.HostPorts || r.Wrapped && s.node.Records.HasCall(r.Key(), backend.Portmap)
}

// MayRemain returns a test of whether a chain can still be in the kernel once the dead are gone.
func (s *Sweep) MayRemain() func(chain string) bool {
	claims := map[string]int{}
	for _, c := range slices.Concat(s.evidence.Claims, s.orphans) {
		claims[c.Object]++
	}
	for _, c := range s.judged {
		if c.Dead {
			claims[c.Object]--
		}
	}
	return func(chain string) bool {
		return claims[strings.TrimPrefix(chain, names.ChainPrefix)] > 0 || s.isBlind() || s.evidence.OnlyOurs
	}
}
