package nftables

import (
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// A chain's hook and a set's type cannot be edited, so an object that has the
// wrong one is misshapen: it must be deleted before its name can be used again.

func dispatchMap(hook plan.Hook, f plan.Family) nft.Set {
	h := headerOf(f)
	return nft.Set{Name: mapName(hook, f), Flags: unix.NFT_SET_MAP, KeyLen: h.length, KeyType: h.keyType}
}

func selfSet(f plan.Family) nft.Set {
	const concatShift = 6 // how nft packs the types of a concatenation
	h := headerOf(f)
	return nft.Set{Name: selfName(f), KeyLen: 2 * h.length, KeyType: h.keyType<<concatShift | h.keyType}
}

func rangeSet(name string, f plan.Family) nft.Set {
	h := headerOf(f)
	return nft.Set{Name: name, Flags: unix.NFT_SET_INTERVAL, KeyLen: h.length, KeyType: h.keyType}
}

// setShapeFault returns "" for a set that we can use, or whose name we do not need.
func setShapeFault(got nft.Set) string {
	for _, f := range plan.Families() {
		ours := []nft.Set{selfSet(f)}
		for hook := range plan.Hooks {
			ours = append(ours, dispatchMap(hook, f))
		}
		if strings.HasPrefix(got.Name, rangesPrefix(f)) {
			ours = append(ours, rangeSet(got.Name, f))
		}
		if strings.HasPrefix(got.Name, learntPrefix(f)) {
			ours = append(ours, learntSet(got.Name, f))
		}
		if strings.HasPrefix(got.Name, poolPrefix(f)) {
			ours = append(ours, poolMap(got.Name, f))
		}
		if slices.ContainsFunc(ours, func(want nft.Set) bool { return want.Name == got.Name && want != got }) {
			return "set " + got.Name + " has the wrong type or flags"
		}
	}
	return ""
}

// chainShapeFault returns "" for a chain that is hooked as we would hook it.
func chainShapeFault(got nft.Chain) string {
	var want nft.Hook
	for hook := range plan.Hooks {
		if got.Name == hook.String() {
			want = baseChains[hook].Hook
		}
	}
	switch {
	case got.Hook != want && want == nft.Hook{}:
		return "chain " + got.Name + " has a hook that is not ours"
	case got.Hook != want:
		return "chain " + got.Name + " has lost its hook or priority"
	case got.Drops:
		return "chain " + got.Name + " has the policy drop"
	}
	return ""
}

// deleteMisshapen also empties the chains that refer to those objects, and
// leaves the transaction with a view of what remains.
func (t *transaction) deleteMisshapen() {
	if len(t.misshapenChains)+len(t.misshapenSets) == 0 {
		return
	}
	rest := *t.view
	rest.chains = maps.Clone(t.chains)
	for name, rules := range t.chains {
		refers := slices.ContainsFunc(rules, func(rule nft.Exprs) bool {
			chain, set := rule.Uses()
			return t.misshapenChains[chain] != "" || t.misshapenSets[set] != ""
		})
		if refers || t.misshapenChains[name] != "" {
			t.FlushChain(name)
			rest.chains[name] = nil
		}
	}
	for name := range t.misshapenSets {
		t.DeleteSet(name)
	}
	for name := range t.misshapenChains {
		t.DeleteChain(name)
		delete(rest.chains, name)
	}
	t.view = &rest
}
