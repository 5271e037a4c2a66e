package session

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/store/records"
)

// Two live records can have one address: twins after wiped leases, or one
// interface under two networks' names. One has the rules, and the other waits.

// Reinstate gives live records back the addresses that they lost to a twin that has gone.
func (s *Session) Reinstate(live []*records.Record) error {
	regained, err := s.Rules.Reinstate(live)
	for _, addr := range regained {
		// The node would go on sending to the twin for half a minute.
		s.Host.Stack.ForgetNeighbour(addr)
	}
	return err
}

// Succeed is Reinstate for a record that is about to go. It returns those
// addresses that stay with the same interface.
func (s *Session) Succeed(leaving *records.Record) (staying []netip.Addr, err error) {
	if leaving == nil || !leaving.Shares {
		return nil, nil
	}
	all, _, err := s.Host.Records.All()
	if err != nil {
		return nil, err
	}
	heirs := slices.DeleteFunc(s.Liveness.Live(all), func(r *records.Record) bool { return r.Key() == leaving.Key() })
	if slices.ContainsFunc(heirs, leaving.IsAliasOf) {
		staying = leaving.Addrs()
	}
	return staying, s.Reinstate(heirs)
}

// FirstName returns the live record that r's interface has under another
// network's name, or nil.
func (s *Session) FirstName(r *records.Record) *records.Record {
	if len(r.Addresses) == 0 {
		return nil
	}
	first, _ := s.Host.Records.Owner(r.Addresses[0].Addr())
	if first == nil || !first.IsAliasOf(r) || !s.Liveness.IsLive(first) {
		return nil
	}
	return first
}

// Follow stores r's names as a second name of first.
func (s *Session) Follow(first, r *records.Record) error {
	first.Shares = true
	if err := s.Host.Records.Update(first); err != nil {
		return err
	}
	return s.Host.Records.Update(first.Follower(r.Network, r.Wrapped))
}
