package sweep

import (
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/links/fake"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

var seeds = flag.Uint64("seeds", 2000, "how many nodes the judge is tried on")

func TestTheJudgeAgainstAModel(t *testing.T) {
	const steps = 30
	met := map[string]int{}
	for seed := range *seeds {
		m := newModel(seed)
		for range steps {
			// Every ADD of ours sweeps here, and otherwise a sweep may be long in coming.
			if m.step(); m.adding.Key == "" && !m.oneIn(3) {
				continue
			}
			if fault := m.sweep(met); fault != "" {
				for _, line := range m.history {
					t.Log(line())
				}
				t.Fatalf("seed %d: %s", seed, fault)
			}
			if m.metLimit {
				break
			}
		}
	}
	for situation, count := range met {
		if count < int(*seeds)/10 {
			t.Errorf("only %d verdicts came with %s", count, situation)
		}
	}
	t.Log(met)
}

// evidence is what a sweep would gather.
func (m *model) evidence() Evidence {
	live := records.NewLiveness(&m.state, &m.stack)
	e := Evidence{Request: Request{Adding: m.adding}, Claims: slices.Clone(m.claims), Census: live.TakeCensus(), Answers: map[netip.Addr]bool{}}
	e.Containers = e.describeContainers(m.records, live)
	e.Networks = []Network{{Name: network, Veths: true, Subnets: []netip.Prefix{subnet}, Bridges: []int{fake.BridgeIndex}}}
	if m.storeIsCertain {
		e.Networks[0].Stores = map[hostlocal.Store]map[netip.Addr]hostlocal.Lease{"store": m.leases}
	}
	if e.HasValid = m.adding.Key == "" && m.oneIn(10); e.HasValid {
		e.Network = network
		for _, c := range m.running {
			for _, i := range c.interfaces {
				e.Valid = append(e.Valid, names.Attachment{ContainerID: c.id, IfName: i.IfName})
			}
		}
	}
	return e
}

// judge answers the probes. A live container may miss one, but not several.
func (m *model) judge(e Evidence) []Judged {
	claims := slices.Clone(e.Claims)
	for _, addr := range slices.SortedFunc(maps.Keys(m.leases), netip.Addr.Compare) {
		owner := names.Attachment{Network: network, ContainerID: m.leases[addr].ContainerID}
		claims = append(claims, backend.Claim{Plugin: backend.HostLocal, Owner: owner, Addr: addr})
	}
	for _, c := range Judge(claims, e) {
		if c.Probes > 0 {
			e.Answers[c.Addr] = e.Answers[c.Addr] || len(m.holders(c.Addr)) > 0 && (c.Probes > 1 || m.oneIn(2))
		}
	}
	return Judge(claims, e)
}

// sweep compares each verdict with the truth, and then acts on it.
func (m *model) sweep(met map[string]int) (fault string) {
	e := m.evidence()
	judged, hasBlank := m.judge(e), len(index(e).blank) > 0
	m.note("sweep; with GC's list: %t", e.HasValid)
	for _, c := range judged {
		if c.Reason != "" {
			m.note("  %s %s %s at %s: dead %t: %s", c.Plugin, c.Owner.ContainerID, c.Owner.IfName, c.Addr, c.Dead, c.Reason)
		}
		m.count(met, c, hasBlank)
		if fault := m.faultOf(c, e); fault != "" {
			return fmt.Sprintf("%s: %s's of %s at %s", fault, c.Plugin, c.Owner, c.Addr)
		}
	}
	for _, c := range judged {
		// A record stays while it is evidence about a claim in doubt.
		isDoubted := func(other Judged) bool {
			return !other.Dead && other.Reason != "" && other.Plugin != backend.HostLocal && other.Addr == c.Addr && other.Owner.ContainerID == c.Owner.ContainerID
		}
		switch {
		case !c.Dead:
		case c.Plugin == backend.Portmap:
			m.claims = slices.DeleteFunc(m.claims, func(other backend.Claim) bool { return other == c.Claim })
		case c.Plugin == backend.Ours && !slices.ContainsFunc(judged, isDoubted):
			m.forget(c.Owner)
		}
	}
	return ""
}

// count keeps the model honest: each situation must really come about.
func (m *model) count(met map[string]int, c Judged, hasBlank bool) {
	note := func(situation string, holds bool) {
		count := met[situation]
		if holds {
			count++
		}
		met[situation] = count
	}
	owner, isLive := m.find(c.Owner.ContainerID), m.user(c.Claim) != nil
	note("an ID that has returned", owner != nil && !isLive)
	note("twins after wiped leases", len(m.holders(c.Addr)) > 1)
	note("a leaked lease", !isLive && m.leases[c.Addr].ContainerID == c.Owner.ContainerID)
	note("a blank veth", hasBlank)
	note("a recorded container that hides its address", isLive && owner.hides && c.Plugin == backend.Ours)
	note("several interfaces", owner != nil && len(owner.interfaces) > 1)
	note("cannot be seen from here", m.stack.NoCensus)
	note("a removal", c.Dead)
	note("a doubt", !c.Dead && c.Reason != "")
}

func (m *model) faultOf(c Judged, e Evidence) string {
	user := m.user(c.Claim)
	switch {
	case c.Dead && c.Reason == "":
		return "a claim is removed with no proof"
	case c.Plugin == backend.HostLocal && c.Dead && len(m.holders(c.Addr)) > 0:
		return "a lease is released whose address is in use"
	case c.Plugin == backend.HostLocal:
	case user != nil && c.Plugin == backend.Ours && (!user.isOurs || user.Attachment != c.Owner):
		// Such rules are neither needed nor another's.
	case user != nil && c.Dead && m.isUndecidable(user):
		m.metLimit = true
	case user != nil && c.Dead:
		return "a live claim is removed"
	case user == nil && !c.Dead && c.Reason == "":
		return "a dead claim is kept without a word"
	case user == nil && !c.Dead && m.isPlainlyDead(c.Claim, e):
		return "a claim is kept that the census proves dead"
	}
	return ""
}

// isPlainlyDead keeps the judge from passing by doubting everything.
func (m *model) isPlainlyDead(c backend.Claim, e Evidence) bool {
	isOutOfSight := func(c *container) bool {
		return c.hides || slices.ContainsFunc(c.interfaces, func(i *iface) bool { return !i.addr.IsValid() })
	}
	if m.stack.NoCensus || e.HasValid || slices.ContainsFunc(m.running, isOutOfSight) {
		return false
	}
	return !slices.ContainsFunc(m.holders(c.Addr), func(i *iface) bool { return i.ContainerID == c.Owner.ContainerID || !m.isVouchedFor(i) })
}

// isVouchedFor reports whether a record names an interface's veth.
func (m *model) isVouchedFor(i *iface) bool {
	r := m.recordOf(i.Attachment)
	return r != nil && !r.Dead && r.HostLink != links.Link{} && r.HostLink == i.link
}

// isUndecidable is the documented limit: the leases were wiped under a container
// that no record vouches for, and its address was given out again.
func (m *model) isUndecidable(i *iface) bool {
	if m.isVouchedFor(i) || len(i.twins) == 0 {
		return false
	}
	// Unseen, it looks like any dead container whose address has been reused.
	if m.stack.NoCensus || m.find(i.ContainerID).hides {
		return true
	}
	// Seen, it looks like the twin, if that has left its lease and rules, and no record shows its death.
	twin := m.leases[i.addr].ContainerID
	showsDeath := func(r *records.Record) bool {
		return r.ContainerID == twin && slices.Contains(r.Addrs(), i.addr) && (r.Dead || r.HostLink != links.Link{})
	}
	return slices.Contains(i.twins, twin) && len(m.holders(i.addr)) == 1 && !slices.ContainsFunc(m.records, showsDeath)
}
