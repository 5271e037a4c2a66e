package sweep

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// remove takes other plugins' rules first and our records last, since those are
// their proof. It corrects the verdict of whatever stays after all.
func (g *gathering) remove(judged []Judged) error {
	var others, ours []*Judged
	for i := range judged {
		if c := &judged[i]; c.Dead && c.Plugin == backend.Ours {
			ours = append(ours, c)
		} else if c.Dead {
			others = append(others, c)
		}
	}
	err := errors.Join(unless(g.removeOthers(others), others), unless(g.removeOurs(ours), ours))
	g.forgetFlows(slices.Concat(others, ours))
	if err == nil && g.unread == nil {
		err = g.removeRecords(ours, judged)
	}
	g.watch(judged)
	return err
}

// unless takes back the verdicts if their removal failed.
func unless(err error, claims []*Judged) error {
	for _, c := range claims {
		if err != nil && c.Dead {
			c.Verdict = kept("%s, but the removal did not finish", c.Reason)
		}
	}
	return err
}

func claimsOf(judged []*Judged) (claims []backend.Claim) {
	for _, c := range judged {
		claims = append(claims, c.Claim)
	}
	return claims
}

// removeOthers looks again afterwards. A container that came back meanwhile has
// found its rules there, and so has not made them.
func (g *gathering) removeOthers(toRemove []*Judged) error {
	if len(toRemove) == 0 {
		return nil
	}
	before := index(g.evidence)
	err := errors.Join(g.node.Records.ForgetPorts(), g.removeClaims(claimsOf(toRemove), before))
	g.look()
	after := index(g.evidence)
	unseen := map[netip.Addr]int{}
	for _, c := range toRemove {
		if !c.Ordered && !after.censusSpeaks(c.Claim) && len(after.otherWitnesses(c.Claim)) == 0 {
			unseen[c.Addr] = 1
		}
	}
	g.probe(unseen)
	returned := slices.DeleteFunc(slices.Clone(toRemove), func(c *Judged) bool {
		isNew := func(n links.Namespace) bool { return !slices.Contains(before.holders[c.Addr], n) }
		_, wasSilent := before.Answers[c.Addr]
		hasReturned := slices.ContainsFunc(after.holders[c.Addr], isNew) || wasSilent && c.Holders == 0 && after.Answers[c.Addr]
		return c.Ordered || !hasReturned || after.leasedToAnother(c.Claim)
	})
	for _, c := range returned {
		c.Verdict = kept("%s, but it is held again, so the rules were put back", c.Reason)
	}
	return errors.Join(err, g.others.PutBack(claimsOf(returned)))
}

func (g *gathering) removeOurs(toRemove []*Judged) error {
	var keys []names.Key
	sets := g.leftovers
	for _, c := range toRemove {
		keys = append(keys, names.Key(c.Object))
		for _, set := range g.ours[names.Key(c.Object)].sets {
			sets = appendNew(sets, set)
		}
	}
	return g.node.RemoveRules(sets, keys)
}

// forgetFlows comes after the rules, or a stream of packets would bind to a dead DNAT again.
func (g *gathering) forgetFlows(removed []*Judged) {
	f := index(g.evidence)
	free, misdirected := map[netip.Addr]bool{}, map[netip.AddrPort]bool{}
	for _, c := range removed {
		stays := c.Plugin != backend.Ours && f.recordOf(c.Claim).isWitness()
		isUnheld := c.Ordered && !stays || len(f.holders[c.Addr]) == 0 && !f.Answers[c.Addr]
		if c.Dead && isUnheld && len(f.otherWitnesses(c.Claim)) == 0 && !f.leasedToAnother(c.Claim) {
			free[c.Addr] = true
		} else if c.Dead && c.Port.Protocol == policy.UDP {
			// It would stay with the address's new owner for as long as packets come.
			misdirected[netip.AddrPortFrom(c.Addr, c.Port.Port)] = true
		}
	}
	if len(free)+len(misdirected) == 0 {
		return
	}
	g.node.Kernel.ForgetFlows(func(flow conntrack.Flow) bool {
		server := netip.AddrPortFrom(flow.Reply.Source.Addr(), flow.Original.Destination.Port())
		return free[flow.Original.Source.Addr()] || free[server.Addr()] || flow.Protocol == policy.UDP && flow.DNATed && misdirected[server]
	})
	g.node.Kernel.AwaitFlows()
}

// removeRecords keeps a record for as long as it may be evidence about a claim that stays.
func (g *gathering) removeRecords(ours []*Judged, all []Judged) error {
	inDoubt := map[netip.Addr][]string{}
	for _, c := range all {
		if !c.Dead && c.Reason != "" {
			inDoubt[c.Addr] = append(inDoubt[c.Addr], c.Owner.ContainerID)
		}
	}
	gone := map[names.Key]bool{}
	var removals []records.Removal
	for _, c := range ours {
		key := names.Key(c.Object)
		o := g.ours[key]
		isEvidence := g.isBlind() || slices.ContainsFunc(o.addrs, func(addr netip.Addr) bool { return slices.Contains(inDoubt[addr], c.Owner.ContainerID) })
		if !gone[key] && (!isEvidence || o.record == nil || g.deathOf(o) == "") {
			gone[key], removals = true, append(removals, records.Removal{Key: key, Addrs: o.addrs, Swept: o.record})
		}
	}
	g.records = slices.DeleteFunc(g.records, func(r *records.Record) bool { return gone[r.Key()] })
	return g.node.Records.Remove(removals...)
}

// watch notes the addresses whose next owner could inherit a host port unawares.
func (g *gathering) watch(judged []Judged) {
	f := index(g.evidence)
	for _, n := range g.node.State.Networks {
		if g.evidence.Network != "" && n.Name != g.evidence.Network || g.evidence.Only != "" || g.isBlind() {
			continue
		}
		n.Swept, n.SweepDue, n.Watched = time.Now().UTC(), false, nil
		for _, c := range judged {
			if c.Dead || c.Plugin != backend.Portmap || c.Owner.Network != n.Name && !within(n.Subnets, c.Addr) {
				continue
			}
			if o := g.ours[f.recordOf(c.Claim).Key()]; o == nil || !g.tellsOfPorts(o.record) || c.Reason != "" {
				n.Watched = appendNew(n.Watched, c.Addr)
			}
			// The blank veth that saved it is most likely an ADD's, which can finish the job.
			if c.Reason != "" && c.Holders == 0 && slices.ContainsFunc(judged, func(o Judged) bool { return !o.Dead && o.Ref != c.Ref && o.Clashes(c.Claim) }) {
				n.SweepDue = true
			}
		}
	}
}

// tellsOfPorts reports whether a record's DEL will have its addresses watched,
// and its ports are this container's, not those of an earlier one with its ID.
func (g *gathering) tellsOfPorts(r *records.Record) bool {
	return r.HostPorts || r.Wrapped && g.node.Records.HasCall(r.Key(), backend.Portmap)
}

// mayRemain returns a test of whether a chain can still be in the kernel.
func (g *gathering) mayRemain(judged []Judged) func(chain string) bool {
	claims := map[string]int{}
	for _, c := range slices.Concat(g.evidence.Claims, g.orphans) {
		claims[c.Object]++
	}
	for _, c := range judged {
		if c.Dead {
			claims[c.Object]--
		}
	}
	return func(chain string) bool {
		return claims[strings.TrimPrefix(chain, names.ChainPrefix)] > 0 || g.isBlind() || g.evidence.OnlyOurs
	}
}
