// Package release takes a network's rules and records away, for uninstall.
package release

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Network removes our rules and records of a network, and leaves its flows
// alone. It spares wrapped containers: Nomad gives both kinds one network name.
func Network(host session.Host, network string) error { return release(host, network, false) }

// HandBack gives the network's wrapped containers the rules that bridge's
// ipMasq would have made, and then takes ours from them.
func HandBack(host session.Host, network string) error { return release(host, network, true) }

func release(host session.Host, network string, wrapped bool) error {
	s, err := host.Begin("uninstall " + network)
	if err != nil {
		return err
	}
	defer s.End()
	s.Guard.Doubt()
	all, unreadable, err := s.AllRecords()
	if err != nil {
		return err
	}
	found, err := s.Rules.Find(backend.RuleSets(), all)
	if err != nil {
		return err
	}
	var removals []records.Removal
	spared := map[names.Key]bool{}
	for _, r := range all {
		if spared[r.Key()] = r.Network != network || r.Wrapped != wrapped; spared[r.Key()] {
			continue
		}
		removals = append(removals, records.Removal{Key: r.Key(), Addrs: r.Addrs()})
		if _, err := s.Succeed(r); err != nil {
			return err
		}
		if wrapped && s.Liveness.IsLive(r) {
			s.Lock.Note("uninstall " + r.ContainerID)
			if err := s.Kernel.Others().Masquerade(r.Attachment, r.Addresses); err != nil {
				return err
			}
		}
	}
	// Rules can outlive their record, and then count as the chained plugin's.
	unrecorded := func(key names.Key) {
		if !wrapped && key.In(network) && !spared[key] {
			removals = append(removals, records.Removal{Key: key})
		}
	}
	for _, u := range unreadable {
		spared[u.Key] = !errors.Is(u.Err, records.ErrCorrupt)
		unrecorded(u.Key)
	}
	var sets []backend.RuleSet
	for _, f := range found {
		sets = append(sets, f.RuleSet)
		for _, installed := range f.Installed {
			unrecorded(installed.Key)
		}
	}
	var goal ruleset.Goal
	for _, removal := range removals {
		goal.Remove = append(goal.Remove, removal.Key)
	}
	if err := s.Rules.Reconcile(sets, goal); err != nil {
		return err
	}
	if !slices.ContainsFunc(all, func(r *records.Record) bool { return r.Network == network && spared[r.Key()] }) {
		err = errors.Join(host.Revisions.Forget(network), s.ForgetFacts())
	}
	err = errors.Join(err, host.Records.Remove(removals...), host.Records.Tidy())
	_, pathErr := s.Rules.SettlePaths()
	return errors.Join(err, pathErr)
}
