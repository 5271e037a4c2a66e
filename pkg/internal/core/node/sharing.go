package node

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/store/records"
)

// Two live records can have one address: twins after wiped leases, or one
// interface under two networks' names. One has the rules, and the other waits.

// handOverAddresses gives live records back what they lost to some that are about to go, and returns those.
func (h *hold) handOverAddresses(leaving ...*records.Record) (heirs []*records.Record, err error) {
	if !slices.ContainsFunc(leaving, func(r *records.Record) bool { return r.Shares }) {
		return nil, nil
	}
	live, err := h.Live()
	if err != nil {
		return nil, err
	}
	return h.reinstate(slices.DeleteFunc(live, func(r *records.Record) bool {
		return slices.ContainsFunc(leaving, func(gone *records.Record) bool { return gone.Attachment == r.Attachment })
	}))
}

// reinstate gives each record back the addresses that none of them has, and returns those that gained one.
func (h *hold) reinstate(live []*records.Record) (heirs []*records.Record, err error) {
	owned := map[netip.Addr]bool{}
	for _, r := range live {
		for _, addr := range r.Owned() {
			owned[addr] = true
		}
	}
	for _, r := range slices.Backward(live) {
		free := slices.DeleteFunc(slices.Clone(r.Lost), func(addr netip.Addr) bool { return owned[addr] })
		if len(free) == 0 {
			continue
		}
		heir := *r
		heir.Lost = slices.DeleteFunc(slices.Clone(r.Lost), func(addr netip.Addr) bool { return !owned[addr] })
		heir.Follows = false
		if err := h.Records.Put(&heir, nil); err != nil {
			return heirs, err
		}
		for _, addr := range free {
			owned[addr] = true
			// The node would go on sending to the twin for half a minute.
			h.Stack.ForgetNeighbour(addr)
		}
		heirs = append(heirs, &heir)
		h.Logs.About(r.Attachment, r.Log()).Info("the container has its addresses back: the other one that claimed them is gone", "addresses", free)
	}
	return heirs, nil
}

// addAlias stores r's names as a second name of first.
func (h *hold) addAlias(first, r *records.Record) error {
	first.Shares = true
	if err := h.Records.Update(first); err != nil {
		return err
	}
	return h.Records.Update(first.Follower(r.Network, r.Wrapped))
}
