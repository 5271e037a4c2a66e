package node

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Del removes an attachment, and returns its record if it had one. It has no
// error, because a failed DEL would stop the plugins before us from running
// theirs. What it cannot do, it leaves to the sweep.
func (n *Node) Del(a names.Attachment) *records.Record {
	s, lockErr := n.host.Begin("DEL " + a.ContainerID)
	if lockErr == nil {
		defer s.End()
	}
	r, err := n.host.Records.Load(a.Key())
	to := n.host.Revisions.LogOf(a.Network, r)
	log := n.host.Logs.About(a, to)
	if lockErr == nil {
		s.LogTo(to)
	}
	if errors.Is(err, records.ErrNewer) {
		log.Warn("not deleted", "error", err)
		return nil
	}
	found, damaged := false, err != nil
	if err = lockErr; err == nil {
		found, err = del(s, a.Key(), r)
	}
	if err != nil && lockErr == nil {
		s.State.Network(a.Network).Swept = time.Time{}
	}
	if err == nil && damaged {
		// Only the record could have named all its addresses.
		err = n.host.Records.Tidy()
	}
	switch {
	case err != nil && r != nil:
		markDead(n.host, r, err)
	case err != nil:
		log.Warn("DEL could not finish, and leaves the rest to the sweep", "error", err)
	case found:
		log.Info("deleted")
	}
	return r
}

func markDead(host session.Host, r *records.Record, cause error) {
	r.Dead = true
	host.Logs.About(r.Attachment, r.Log()).Warn("could not finish, and leaves the rest to the sweep", "error", errors.Join(cause, host.Records.Update(r)))
}

func del(s *session.Session, key names.Key, r *records.Record) (found bool, err error) {
	// The addresses' flows are another's if the index says so.
	own := func(addrs []netip.Addr) []netip.Addr {
		return slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
			return !slices.Contains([]names.Key{"", key}, s.Host.Records.Claimant(addr))
		})
	}
	s.Guard.Remove(r)
	removal, sets, known := records.Removal{Key: key}, backend.RuleSets(), []*records.Record{}
	if r != nil {
		removal.Addrs, known = r.Addrs(), append(known, r)
		ending := own(r.Owned())
		staying, err := s.Succeed(r)
		if err != nil {
			return false, err
		}
		if r.BootID == s.State.BootID && staying == nil {
			s.ForgetFlows(ending)
		}
		if r.HostPorts || r.Wrapped {
			// Should portmap's DEL not follow, its rules would lead to the address's next owner.
			s.State.Network(r.Network).Watch(r.Addrs())
		}
		sets = s.Rules.RemoveRecorded(r)
	}
	holding, err := s.Rules.Find(sets, known)
	if err != nil {
		return false, err
	}
	var toChange []backend.RuleSet
	var unrecorded []netip.Addr
	for _, h := range holding {
		i := slices.IndexFunc(h.Installed, func(installed backend.Installed) bool { return installed.Key == key })
		if i >= 0 {
			found, unrecorded = true, append(unrecorded, h.Installed[i].Addresses...)
		}
		if i >= 0 || r != nil || h.HasOrphans {
			toChange = append(toChange, h.RuleSet)
		}
	}
	unrecorded = slices.DeleteFunc(unrecorded, func(addr netip.Addr) bool { return slices.Contains(removal.Addrs, addr) })
	removal.Addrs = append(removal.Addrs, unrecorded...)
	s.ForgetFlows(own(unrecorded))
	if err := s.Rules.Reconcile(toChange, ruleset.Goal{Remove: []names.Key{key}}); err != nil {
		return false, err
	}
	defer afterRepair(s)
	return found || r != nil, s.Host.Records.Remove(removal)
}
