// Package foreign reads and removes the per-container rules of the reference
// plugins: bridge's and ptp's ipMasq, portmap, and firewall.
package foreign

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// Plugins is most of backend.Others.
type Plugins struct {
	Conn  *nfnetlink.Conn
	Tools *xtables.Tools
	// MayHaveChains says, with no child process, whether a save could show any.
	MayHaveChains func(backend.RuleSet) (bool, error)

	// read holds the rules behind each claim's Ref.
	read []rules
}

// rules is what was read for one claim.
type rules struct {
	native []nft.Rule
	own    []line
	chain  *chain
}

func (p *Plugins) refer(c backend.Claim, r rules) backend.Claim {
	c.Ref, p.read = len(p.read), append(p.read, r)
	return c
}

// Read implements backend.Others.
func (p *Plugins) Read() (traces backend.Traces, unread []error) {
	for _, set := range backend.RuleSets() {
		read := p.readIPTables
		if set.Backend == backend.NFTables {
			read = p.readNFTables
		}
		if err := read(set, &traces); err != nil {
			unread = append(unread, fmt.Errorf("other plugins' rules in %s cannot be read: %w", set, err))
		}
	}
	return traces, unread
}

// Remove implements backend.Others.
func (p *Plugins) Remove(claims []backend.Claim) error {
	return p.change(claims, p.removeNative, removal)
}

// PutBack implements backend.Others.
func (p *Plugins) PutBack(claims []backend.Claim) error {
	return p.change(claims, p.putBackNative, restoration)
}

// change makes one transaction in each rule set. The plugins do not wait for
// our lock, so it may have to read again.
func (p *Plugins) change(claims []backend.Claim, native func([]rules) error, script func([]rules, map[string]*chain) []byte) error {
	const attempts = 5
	var errs []error
	for _, set := range backend.RuleSets() {
		var here []rules
		for _, c := range claims {
			if c.RuleSet == set {
				here = append(here, p.read[c.Ref])
			}
		}
		var err error
		for attempt := 0; attempt < attempts && len(here) > 0; attempt++ {
			if set.Backend == backend.NFTables {
				err = native(here)
			} else {
				err = p.restore(set, here, script)
			}
			if !errors.Is(err, backend.ErrRefused) {
				break
			}
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Admits implements backend.Others.
func (p *Plugins) Admits(addr netip.Addr) (bool, error) {
	tool, err := p.Tools.Own(plan.FamilyOf(addr))
	if err != nil {
		return false, err
	}
	dump, err := tool.Save()
	if err != nil {
		return false, err
	}
	accepts := slices.ContainsFunc(dump.Filter[firewallChain], func(r xtables.Rule) bool { return r.Source() == addr })
	return accepts && jumpsTo(dump.Filter["FORWARD"], firewallChain), nil
}

func jumpsTo(rules []xtables.Rule, chain string) bool {
	return slices.ContainsFunc(rules, func(r xtables.Rule) bool { return r.Target() == chain })
}
