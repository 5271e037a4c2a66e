// Package leases releases host-local's leases of addresses that nobody has.
package leases

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/rules/backend"
)

// grace is longer than any ADD, which may take its lease before it makes a veth.
const grace = 10 * time.Minute

// Report is what became of the leases that are not plainly in use.
type Report struct {
	Findings []sweep.Finding
	// Old and Young count those of vacant addresses. Young ones stay.
	Old, Young int
}

// Release follows a sweep in the same session. In a read-only one it only says what would go.
func Release(s *session.Session, swept sweep.Report) (report Report, err error) {
	claims, read := gather(s, swept.Networks)
	if len(claims) == 0 {
		return report, nil
	}
	failed := map[hostlocal.Store]error{}
	for i, c := range swept.Decide(claims) {
		store := hostlocal.Store(c.Object)
		switch {
		case c.Reason == "":
			continue
		case c.Dead && time.Since(read[i].Written) < grace:
			c.Verdict = sweep.Verdict{Reason: c.Reason + ", but the lease is not ten minutes old"}
			report.Young++
		case c.Dead && !s.ReadOnly:
			c.Dead = false
			if failed[store] == nil {
				c.Dead, failed[store] = store.ReleaseUnchanged(c.Addr, read[i])
			}
			note(s, &c)
		}
		if c.Dead {
			report.Old++
		}
		report.Findings = append(report.Findings, sweep.Finding{
			Removed: c.Dead, Plugin: c.Plugin, Network: c.Owner.Network, ContainerID: c.Owner.ContainerID,
			Object: c.Object + "/" + c.Addr.String(), Addresses: []netip.Addr{c.Addr}, Reason: c.Reason,
		})
	}
	return report, errors.Join(slices.Collect(maps.Values(failed))...)
}

// note logs a release, or says in the verdict that there was none.
func note(s *session.Session, c *sweep.Judged) {
	if !c.Dead {
		c.Reason += ", but the lease has changed or could not be released"
		return
	}
	s.State.SweepRemovals++
	s.Host.Logs.To(s.Host.Revisions.LogOf(c.Owner.Network, nil)).Info("swept",
		"network", c.Owner.Network, "containerID", c.Owner.ContainerID, "plugin", c.Plugin, "object", c.Object+"/"+c.Addr.String(), "proof", c.Reason)
}

// gather makes a claim of each lease in a certain store.
func gather(s *session.Session, networks []sweep.Network) (claims []backend.Claim, read []hostlocal.Lease) {
	isHere := func(addr netip.Addr) bool { return s.Host.Stack.Direct(addr) != 0 }
	for _, n := range networks {
		for store, leases := range n.Stores {
			addrs := slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare)
			// From another namespace, every address would look vacant.
			if s.State.NetNS != s.Host.Stack.Namespace() && !slices.ContainsFunc(addrs, isHere) {
				continue
			}
			for _, addr := range addrs {
				owner := names.Attachment{Network: n.Name, ContainerID: leases[addr].ContainerID}
				claims = append(claims, backend.Claim{Plugin: backend.HostLocal, Object: string(store), Owner: owner, Addr: addr})
				read = append(read, leases[addr])
			}
		}
	}
	return claims, read
}
