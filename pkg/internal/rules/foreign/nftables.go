package foreign

import (
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
)

// listNative returns the rules of the plugins' own tables.
func (p *Plugins) listNative() (all []nft.Rule, err error) {
	for _, table := range []nft.TableID{
		{Family: unix.NFPROTO_INET, Name: "cni_plugins_masquerade"},
		{Family: unix.NFPROTO_IPV4, Name: "cni_hostport"},
		{Family: unix.NFPROTO_IPV6, Name: "cni_hostport"},
	} {
		exists, err := table.Exists(p.Conn)
		if err != nil {
			return nil, err
		}
		if !exists {
			continue
		}
		listed, err := table.Rules(p.Conn, "")
		if err != nil {
			return nil, err
		}
		all = append(all, listed...)
	}
	return all, nil
}

func (p *Plugins) readNFTables(set backend.RuleSet, into *backend.Traces) error {
	all, err := p.listNative()
	hooked := map[nft.TableID]bool{}
	for _, rule := range all {
		hooked[rule.Table] = hooked[rule.Table] || rule.Chain == "prerouting"
	}
	for _, rule := range all {
		if claim, ok := nativeClaim(rule); ok {
			claim.RuleSet, claim.Unhooked = set, claim.Plugin == backend.Portmap && !hooked[rule.Table]
			into.Claims = append(into.Claims, p.refer(claim, rules{native: []nft.Rule{rule}}))
		}
	}
	return err
}

func nativeClaim(rule nft.Rule) (backend.Claim, bool) {
	c := backend.Claim{Object: rule.Table.Name}
	operands := rule.Operands()
	if rule.Comment == "" || len(operands) == 0 {
		return c, false
	}
	switch rule.Chain {
	case "masq_checks":
		c.Plugin, c.Addr = backend.Bridge, operands[0]
		return c, readBridgeComment(&c, rule.Comment)
	case "hostports", "hostip_hostports", "masquerading":
		// These give the ID, but not the network.
		c.Plugin, c.Owner.ContainerID, c.Addr = backend.Portmap, rule.Comment, operands[len(operands)-1]
		if summary := rule.Summary(); summary.To.IsValid() {
			c.Port = portOf(summary)
		}
		return c, true
	}
	return c, false
}

func shortHash(text string) string {
	sum := sha512.Sum512([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// readBridgeComment reads "NETHASH-HASH, net: N, if: I, id: ID". bridge cuts
// it at 128 bytes, which takes the end off a 64-digit ID on most networks.
func readBridgeComment(c *backend.Claim, comment string) bool {
	hashes, rest, _ := strings.Cut(comment, ", net: ")
	network, rest, _ := strings.Cut(rest, ", if: ")
	ifName, id, _ := strings.Cut(rest, ", id: ")
	networkHash, instanceHash, _ := strings.Cut(hashes, "-")
	if networkHash != shortHash(network) {
		return false
	}
	c.Owner.Network, c.Owner.ContainerID, c.IDIsCut = network, id, instanceHash != shortHash(ifName+":"+id)
	return true
}

// changeNative passes apply those of the claims' rules that are, or are not, in the kernel.
func (p *Plugins) changeNative(claims []rules, pick func(read nft.Rule, now []nft.Rule) bool, apply func([]nft.Rule) error) error {
	now, err := p.listNative()
	if err != nil {
		return err
	}
	byComment := map[string][]nft.Rule{}
	for _, rule := range now {
		byComment[rule.Comment] = append(byComment[rule.Comment], rule)
	}
	var picked []nft.Rule
	for _, claim := range claims {
		for _, rule := range claim.native {
			if pick(rule, byComment[rule.Comment]) {
				picked = append(picked, rule)
			}
		}
	}
	if len(picked) == 0 {
		return nil
	}
	if err = apply(picked); errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%w: %w", backend.ErrRefused, err)
	}
	return err
}

func (p *Plugins) removeNative(claims []rules) error {
	// A handle alone could be another rule's, if the table has been made again.
	isThere := func(read nft.Rule, now []nft.Rule) bool {
		return slices.ContainsFunc(now, func(r nft.Rule) bool { return r.Handle() == read.Handle() && r.Same(read) })
	}
	return p.changeNative(claims, isThere, func(picked []nft.Rule) error { return nft.DeleteRules(p.Conn, picked) })
}

func (p *Plugins) putBackNative(claims []rules) error {
	isMissing := func(read nft.Rule, now []nft.Rule) bool { return !slices.ContainsFunc(now, read.Same) }
	return p.changeNative(claims, isMissing, func(picked []nft.Rule) error { return nft.AppendRules(p.Conn, picked) })
}
