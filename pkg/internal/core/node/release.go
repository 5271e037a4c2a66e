package node

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Release removes our rules and records of a network, for uninstall, and leaves its
// flows alone. It spares wrapped containers: Nomad gives both kinds one network name.
func (n *Node) Release(network string) error {
	return n.changing("uninstall "+network, func(h *hold) error { return h.release(network, false) })
}

// HandBack gives the network's wrapped containers the rules that bridge's
// ipMasq would have made, and then takes ours from them.
func (n *Node) HandBack(network string) error {
	return n.changing("uninstall "+network, func(h *hold) error { return h.release(network, true) })
}

// BareGateways returns the networks that make this node a gateway, and have neither a container nor a conflist in the usual folders.
// The wrapper's is left to HandBack.
func (n *Node) BareGateways() (networks []string, err error) {
	err = n.Peek(func(v *View) error {
		all, _, err := v.Records.All()
		if err != nil {
			return err
		}
		networks, err = v.Revisions.Networks()
		networks = slices.DeleteFunc(networks, func(name string) bool {
			if name == revisions.NodeNetwork {
				return false
			}
			rev, err := v.Revisions.LastGood(name)
			return err != nil || rev.Wrapped || !v.MakesGateway(name, v.State.Paths) ||
				slices.ContainsFunc(all, func(r *records.Record) bool { return r.Network == name }) ||
				slices.ContainsFunc(v.Conflists(), func(c conflist.Network) bool { return c.Name == name })
		})
		return err
	})
	return networks, err
}

func (h *hold) release(network string, wrapped bool) error {
	all, unreadable, err := h.All()
	if err != nil {
		return err
	}
	found, err := ruleset.Find(h.Kernel, h.State, all)
	if err != nil {
		return err
	}
	s := scope{undone: true}
	var leaving []*records.Record
	spared := map[names.Key]bool{}
	for _, r := range all {
		if r.Network != network || r.Wrapped != wrapped {
			spared[r.Key()] = true
			continue
		}
		leaving = append(leaving, r)
		s.remove = append(s.remove, records.Removal{Key: r.Key(), Addrs: r.Addrs()})
		if wrapped && h.Liveness.IsLive(r) {
			h.lock.Note("uninstall " + r.ContainerID)
			if err := h.Kernel.Others().Masquerade(r.Attachment, r.Addresses); err != nil {
				return err
			}
		}
	}
	// Rules can outlive their record, and then count as the chained plugin's.
	unrecorded := func(key names.Key) {
		if !wrapped && key.In(network) && !spared[key] {
			s.remove = append(s.remove, records.Removal{Key: key})
		}
	}
	for _, u := range unreadable {
		spared[u.Key] = !errors.Is(u.Err, records.ErrCorrupt)
		unrecorded(u.Key)
	}
	for _, f := range found {
		s.sets = append(s.sets, f.RuleSet)
		for _, installed := range f.Installed {
			unrecorded(installed.Key)
		}
	}
	s.put, err = h.handOverAddresses(leaving...)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(all, func(r *records.Record) bool { return r.Network == network && spared[r.Key()] }) {
		err = errors.Join(h.Revisions.Forget(network), h.forgetFacts())
	}
	err = errors.Join(err, h.converge(s).allErrors(), h.Records.Tidy())
	if !h.Hosts.InUse() {
		err = errors.Join(err, h.Revisions.Learnt.Clear())
	}
	return err
}
