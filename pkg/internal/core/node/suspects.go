package node

import (
	"errors"
	"maps"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/store/records"
)

// suspects is every container that the node has rules or a record for.
type suspects struct {
	records    []*records.Record
	unreadable []records.Unreadable
	ours       []sweep.Ours
	// places says where each of ours has rules.
	places map[names.Key][]backend.RuleSet
	others []foreign.Rules
	// sawOthers is set if other plugins' rules were looked for.
	sawOthers bool
	mapping   records.Mapping
	debris    []backend.RuleSet
	// newer holds the records that must be left alone, with their rules.
	newer []records.Unreadable
	// unread says which places could not be read.
	unread error
}

// gather reads each place once, however many rules it has.
func (t *turn) gather(withOthers bool) (*suspects, error) {
	all, unreadable, err := t.store.All()
	if err != nil {
		return nil, err
	}
	s := &suspects{records: all, unreadable: unreadable, places: map[names.Key][]backend.RuleSet{}}
	// Without the file, the records and leases still name most owners.
	s.mapping, _ = t.store.Mapping()

	ours := map[names.Key]*sweep.Ours{}
	for _, r := range all {
		ours[r.Key()] = &sweep.Ours{Key: r.Key(), Names: r.Attachment, Record: r, Addresses: r.Addrs()}
	}
	for _, u := range unreadable {
		ours[u.Key] = &sweep.Ours{Key: u.Key, Damaged: true}
	}
	t.gatherOurRules(s, ours)
	for chain, owner := range s.mapping {
		if key := owner.Key(); chain == iptables.ContainerChain(key) {
			if ours[key] == nil {
				ours[key] = &sweep.Ours{Key: key}
			}
			ours[key].Names = owner
		}
	}
	for _, u := range unreadable {
		if !errors.Is(u.Err, records.ErrCorrupt) {
			s.newer = append(s.newer, u)
			delete(ours, u.Key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(ours)) {
		s.ours = append(s.ours, *ours[key])
	}
	if withOthers {
		t.gatherOthers(s)
	}
	return s, nil
}

func (t *turn) gatherOurRules(s *suspects, ours map[names.Key]*sweep.Ours) {
	places, err := t.placesWhere(t.mayHoldOurs)
	s.unread = errors.Join(s.unread, err)
	for _, place := range places {
		view, err := t.view(place)
		if err != nil {
			s.unread = errors.Join(s.unread, err)
			continue
		}
		if view.HasOrphans() {
			s.debris = append(s.debris, place)
		}
		for _, held := range view.Installed() {
			o := ours[held.Key]
			if o == nil {
				o = &sweep.Ours{Key: held.Key}
				ours[held.Key] = o
			}
			if o.HasRules = true; o.Names == (names.Attachment{}) {
				o.Names = held.Names
			}
			if o.Record == nil {
				o.Addresses = append(o.Addresses, held.Addresses...)
			}
			s.places[held.Key] = append(s.places[held.Key], place)
		}
	}
}

func (t *turn) gatherOthers(s *suspects) {
	native, err := foreign.InNFTables(&t.conn)
	places, placesErr := t.placesWhere(func(p backend.RuleSet) (bool, error) {
		if p.Backend == backend.NFTables {
			return false, nil
		}
		return t.hasNAT(p)
	})
	s.others, s.sawOthers, s.unread = native, true, errors.Join(s.unread, err, placesErr)
	for _, place := range places {
		dump, err := t.tools[place].Save()
		if err != nil {
			s.unread = errors.Join(s.unread, err)
			continue
		}
		for _, r := range foreign.InIPTables(place, dump.NAT) {
			if owner := s.mapping[r.Chain]; r.ContainerID == "" && foreign.ChainName(r.Plugin, owner.Network, owner.ContainerID) == r.Chain {
				r.Network, r.ContainerID = owner.Network, owner.ContainerID
			}
			s.others = append(s.others, r)
		}
	}
}

// networks lists every network that a suspect names.
func (s *suspects) networks() []string {
	var networks []string
	for _, o := range s.ours {
		networks = append(networks, o.Names.Network)
	}
	for _, r := range s.others {
		networks = append(networks, r.Network)
	}
	return networks
}

// removeOthers deletes other plugins' rules, with one change for each place.
func (t *turn) removeOthers(dead []foreign.Rules) error {
	var errs []error
	for _, place := range backend.RuleSets() {
		here := slices.DeleteFunc(slices.Clone(dead), func(r foreign.Rules) bool { return r.RuleSet != place })
		switch {
		case len(here) == 0:
		case place.Backend == backend.NFTables:
			errs = append(errs, foreign.RemoveRules(&t.conn, here))
		default:
			errs = append(errs, foreign.RemoveChains(t.tools[place], here))
			t.forget(place)
		}
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return t.editMapping(func(m records.Mapping) {
		for _, r := range dead {
			delete(m, r.Chain)
		}
	})
}
