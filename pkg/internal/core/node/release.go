package node

import (
	"errors"
	"net/netip"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/records"
)

// Release removes our rules and records of a network, and leaves its flows
// alone. It spares wrapped containers: Nomad gives both kinds one network name.
func (n *Node) Release(network string) error { return n.release(network, false) }

// HandBack gives the network's wrapped containers the rules that bridge's
// ipMasq would have made, and then takes ours from them.
func (n *Node) HandBack(network string) error { return n.release(network, true) }

func (n *Node) release(network string, wrapped bool) error {
	t, err := n.begin("uninstall " + network)
	if err != nil {
		return err
	}
	defer t.end()
	if err := t.inNodeNamespace(); err != nil {
		return err
	}
	s, err := t.gather(false)
	if err == nil {
		err = s.unread
	}
	if err != nil {
		return err
	}
	var all []doomed
	var keys []names.Key
	var running []*records.Record
	for _, o := range s.ours {
		if o.Key.In(network) && wrapped == (o.Record != nil && o.Record.Wrapped) {
			all, keys = append(all, doomed{o.Key, o.Addresses}), append(keys, o.Key)
			if wrapped && o.Record.Death(t.bootID) == "" {
				running = append(running, o.Record)
			}
		}
	}
	for _, f := range plan.Families() {
		if err := t.writeBridgeRules(running, f); err != nil {
			return err
		}
	}
	places, err := t.placesWhere(t.mayHoldOurs)
	if err == nil {
		err = t.removeFrom(places, keys)
	}
	if err != nil {
		return err
	}
	return errors.Join(t.removeRecords(all), t.store.Tidy())
}

func (t *turn) writeBridgeRules(running []*records.Record, f plan.Family) error {
	// bridge has one chain for a container, whatever its interfaces.
	addresses := map[names.Attachment][]netip.Prefix{}
	for _, r := range running {
		container := names.Attachment{Network: r.Network, ContainerID: r.ContainerID}
		for _, own := range r.Addresses {
			if plan.FamilyOf(own.Addr()) == f {
				addresses[container] = append(addresses[container], own)
			}
		}
	}
	if len(addresses) == 0 {
		return nil
	}
	program, err := t.state.Programs.Find("", f)
	if err != nil {
		return err
	}
	place := backend.RuleSetOf(program.Backend, f)
	lacks, err := t.lacks(place)
	if err != nil {
		return err
	}
	defer t.forget(place)
	dump, err := t.tools[place].Save()
	if err != nil {
		return err
	}
	var script xtables.Script
	for container, own := range addresses {
		foreign.WriteMasquerade(&script, dump.NAT, container, own, !lacks.Comments)
	}
	_, err = t.tools[place].Restore(script.For("nat"))
	return err
}
