package netfilter

import (
	"errors"
	"fmt"
	"slices"

	"ip-masq/pkg/internal/linux/netns"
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

	for _, set := range backend.RuleSets() {
		if set.Backend != backend.NFTables {
			k.surveyIPTables(&s, set)
		}
	}
	nativeErr := surveyNFTables(&s, &k.conn)
	return s, errors.Join(err, nativeErr)
}

func (k *kernel) surveyIPTables(s *backend.Survey, set backend.RuleSet) {
	if !k.isInUse(set) {
		return
	}
	tool, err := k.tools.For(set)
	var tables map[string]xtables.Listed
	if err == nil {
		tables, err = tool.List()
	}
	switch {
	case err == nil:
		surveyListing(s, tool.Program, tables)
	case set.Backend == backend.IPTablesLegacy:
		// What iptables-nft cannot list is read from nf_tables instead.
		s.Unread = append(s.Unread, fmt.Errorf("the tables of %s cannot be read: %w", set, err))
	}
}

// isInUse spares a child process where a variant has no table.
func (k *kernel) isInUse(set backend.RuleSet) bool {
	if set.Backend == backend.IPTablesLegacy {
		return xtables.LegacyInUse(set.Family)
	}
	return slices.ContainsFunc([]string{"raw", "mangle", "filter", "nat"}, func(name string) bool {
		exists, _ := iptables.InNFTables(set.Family, name).Exists(&k.conn)
		return exists
	})
}

// probeElsewhere probes in a scratch namespace, so as to leave no table behind.
// Without CAP_SYS_ADMIN the program stays unprobed.
func probeElsewhere(program backend.Program) backend.OwnIPTables {
	own := backend.OwnIPTables{Program: program}
	if own.Missing != nil {
		return own
	}
	err := netns.DoInScratch(func() error {
		missing, err := iptables.Probe(&xtables.Tool{Program: program})
		if err == nil {
			own.Missing = &missing
		}
		return err
	})
	own.NoNAT = errors.Is(err, backend.ErrNoNAT)
	return own
}
