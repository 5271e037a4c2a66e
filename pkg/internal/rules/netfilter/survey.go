package netfilter

import (
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/plugins/pkg/ns"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

func (k *kernel) Survey() (s backend.Survey, err error) {
	if _, err = (nativeTable{k}).Probe(); errors.Is(err, backend.ErrNoNAT) {
		s.NFTablesFault, err = err.Error(), nil
	}
	for _, f := range plan.Families() {
		if tool, err := k.tools.Own(f); err == nil {
			s.IPTables = append(s.IPTables, probeElsewhere(tool.Program))
		}
	}

	var saved []backend.RuleSet
	var rivals []backend.Rival
	for _, set := range backend.RuleSets() {
		if set.Backend == backend.NFTables {
			continue
		}
		if loaded, _ := k.hasNAT(set); !loaded {
			continue
		}
		dump, err := k.tools.Save(set)
		if err == nil {
			tool, _ := k.tools.For(set)
			saved, rivals = append(saved, set), append(rivals, rivalsInIPTables(tool.Program, dump.NAT)...)
		} else if set.Backend == backend.IPTablesLegacy || !errors.Is(err, backend.ErrNoProgram) {
			s.Unread = append(s.Unread, fmt.Errorf("the nat table of %s cannot be read: %w", set, err))
		}
	}
	native, nativeErr := rivalsInNFTables(&k.conn, saved)
	s.Rivals = slices.Concat(native, rivals)
	return s, errors.Join(err, nativeErr)
}

// probeElsewhere probes in a scratch namespace, so as to leave no table behind.
// Without CAP_SYS_ADMIN the program stays unprobed.
func probeElsewhere(program backend.Program) backend.OwnIPTables {
	own := backend.OwnIPTables{Program: program}
	if own.Missing != nil {
		return own
	}
	scratch, err := ns.TempNetNS()
	if err != nil {
		return own
	}
	defer func() { _ = scratch.Close() }()
	err = scratch.Do(func(ns.NetNS) error {
		missing, err := iptables.Probe(&xtables.Tool{Program: program})
		if err == nil {
			own.Missing = &missing
		}
		return err
	})
	own.NoNAT = errors.Is(err, backend.ErrNoNAT)
	return own
}
