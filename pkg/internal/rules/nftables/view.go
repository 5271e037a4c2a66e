package nftables

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

type view struct {
	table           nft.TableID
	conn            *nfnetlink.Conn
	exists, dormant bool
	chains          map[string][]nft.Exprs
	sets            map[string]bool
	// These hold the fault of each misshapen object. Such a set is not in sets.
	misshapenChains, misshapenSets map[string]string
	// members holds the elements of the dispatch maps and the self sets, by key.
	members map[string]map[string]nft.Element
	// faults remembers what was wrong with each chain and set that was compared.
	faults map[string][]string
	// learnt holds the elements of each learnt set that was compared, as they were after readAt.
	learnt map[string]map[nft.Element]bool
	readAt time.Time
}

// perAddressSets lists the sets that hold one element for each container address.
func perAddressSets(f plan.Family) []string {
	sets := []string{selfName(f)}
	for h := range plan.Hooks {
		sets = append(sets, mapName(h, f))
	}
	return sets
}

// Read implements backend.Table.
func (t Table) Read() (backend.View, error) {
	v := &view{
		table: Ours(), conn: t.Conn, chains: map[string][]nft.Exprs{}, sets: map[string]bool{},
		members: map[string]map[string]nft.Element{}, faults: map[string][]string{},
		learnt: map[string]map[nft.Element]bool{}, readAt: time.Now(),
		misshapenChains: map[string]string{}, misshapenSets: map[string]string{},
	}
	state, err := Ours().State(t.Conn)
	if err != nil || state == nft.Absent {
		return v, err
	}
	v.exists, v.dormant = true, state == nft.Dormant

	if err := v.readChains(); err != nil {
		return nil, err
	}
	rules, err := Ours().Rules(t.Conn, "")
	if err != nil {
		return nil, err
	}
	for _, rule := range rules {
		v.chains[rule.Chain] = append(v.chains[rule.Chain], rule.Exprs)
	}
	sets, err := Ours().Sets(t.Conn)
	if err != nil {
		return nil, err
	}
	for _, set := range sets {
		if fault := setShapeFault(set); fault != "" {
			v.misshapenSets[set.Name] = fault
		} else {
			v.sets[set.Name] = true
		}
	}
	return v, v.readMembers()
}

func (v *view) readChains() error {
	chains, err := Ours().DescribeChains(v.conn)
	if err != nil {
		return err
	}
	// The kernel lists all tables' chains by position, so another's commit can hide
	// one of ours, and not always with a sign. Any other chain shows by its rules.
	for hook := range plan.Hooks {
		chain, err := Ours().Chain(v.conn, hook.String())
		if err != nil {
			return err
		}
		if chain.Name != "" {
			chains = append(chains, chain)
		}
	}
	for _, chain := range chains {
		v.chains[chain.Name] = nil
		if fault := chainShapeFault(chain); fault != "" {
			v.misshapenChains[chain.Name] = fault
		}
	}
	return nil
}

func (v *view) readMembers() error {
	for _, set := range slices.Concat(perAddressSets(plan.IPv4), perAddressSets(plan.IPv6)) {
		if !v.sets[set] {
			continue
		}
		elements, err := Ours().Elements(v.conn, set)
		if err != nil {
			return err
		}
		v.members[set] = make(map[string]nft.Element, len(elements))
		for _, e := range elements {
			v.members[set][e.Key] = e
		}
	}
	return nil
}

func (v *view) Installed() []backend.Installed {
	return backend.Group(func(add func(names.Key, string, netip.Addr)) {
		for _, f := range plan.Families() {
			for _, e := range v.members[mapName(plan.Early, f)] {
				if key, label, ok := ownerOf(e); ok {
					add(key, label, e.Addr())
				}
			}
		}
	})
}

func (v *view) HasOrphans() bool {
	return v.exists && len(v.members[mapName(plan.Early, plan.IPv4)])+len(v.members[mapName(plan.Early, plan.IPv6)]) == 0
}

func (v *view) Intact(s backend.Stamp) bool {
	_, inEpoch := v.chains[epochPrefix+s.Epoch]
	if !inEpoch && v.exists {
		// It has no rules to show by; see readChains.
		inEpoch, _ = Ours().HasChain(v.conn, epochPrefix+s.Epoch)
	}
	_, witnessed := v.members[mapName(plan.Early, plan.FamilyOf(s.Last))][string(s.Last.AsSlice())]
	return inEpoch && witnessed && len(v.tableFaults(s.Hooks())) == 0 && !v.hasFlushedChain()
}

func (v *view) hasFlushedChain() bool {
	for name, rules := range v.chains {
		if len(rules) == 0 && !strings.HasPrefix(name, epochPrefix) {
			return true
		}
	}
	return false
}

// InPlace is always true: a base chain's priority fixes its order.
func (v *view) InPlace() bool { return true }

func (v *view) Diff(e backend.Entry) ([]string, error) {
	if !v.exists {
		return []string{"table inet " + Ours().Name + " is missing"}, nil
	}
	faults, err := v.learntFaults(&e)
	if err != nil {
		return nil, err
	}
	faults = append(faults, v.tableFaults(e.Hooks())...)
	for _, want := range elementsOf(&e) {
		addr, _ := netip.AddrFromSlice([]byte(want.Key))
		if want.Chain == "" {
			addr, _ = netip.AddrFromSlice([]byte(want.Key[:len(want.Key)/2]))
		}
		switch got, found := v.members[want.set][want.Key]; {
		case !found:
			faults = append(faults, fmt.Sprintf("%s is missing from %s", addr, want.set))
		case got != want.Element:
			faults = append(faults, fmt.Sprintf("%s in %s leads to %s for %q, not to %s", addr, want.set, got.Chain, got.Comment, want.Chain))
		}
	}
	for _, a := range e.Addresses {
		for _, chain := range a.Program {
			found, err := v.programFaults(chain)
			if err != nil {
				return nil, err
			}
			faults = append(faults, found...)
		}
	}
	slices.Sort(faults)
	return slices.Compact(faults), nil
}

// tableFaults names what is wrong with the parts that all containers share.
func (v *view) tableFaults(hooks plan.HookSet) []string {
	faults := slices.Collect(maps.Values(v.misshapenChains))
	faults = slices.AppendSeq(faults, maps.Values(v.misshapenSets))
	if v.dormant {
		faults = append(faults, "table inet "+Ours().Name+" is dormant")
	}
	for _, hook := range hooks.All() {
		if _, compared := v.faults[hook.String()]; !compared {
			v.faults[hook.String()] = v.chainFaults(hook.String(), hookRules(hook))
		}
		faults = append(faults, v.faults[hook.String()]...)
		for _, f := range plan.Families() {
			if _, found := v.members[mapName(hook, f)][""]; found {
				faults = append(faults, mapName(hook, f)+" has an element for every address")
			}
		}
	}
	return faults
}

func (v *view) chainFaults(name string, want []nft.Exprs) []string {
	got, found := v.chains[name]
	if !found {
		return []string{"chain " + name + " is missing"}
	}
	for i := range want {
		if i >= len(got) || !got[i].Equal(want[i]) {
			return []string{fmt.Sprintf("rule %d of chain %s is missing or changed", i+1, name)}
		}
	}
	if len(got) > len(want) {
		return []string{fmt.Sprintf("chain %s has a rule that is not ours after rule %d", name, len(want))}
	}
	return nil
}

// programFaults compares a chain and all that it leads to.
func (v *view) programFaults(c *plan.Chain) ([]string, error) {
	if c == nil {
		return nil, nil
	}
	name := chainName(c)
	if faults, compared := v.faults[name]; compared {
		return faults, nil
	}
	faults := v.chainFaults(name, chainRules(c))
	for _, r := range c.Rules {
		ofSet, err := v.setFaults(r.ToSet)
		if err != nil {
			return nil, err
		}
		ofPool, err := v.poolFaults(r.Pool)
		if err != nil {
			return nil, err
		}
		further, err := v.programFaults(r.Chain)
		if err != nil {
			return nil, err
		}
		faults = slices.Concat(faults, ofSet, ofPool, further)
	}
	// Many rules may lead to one chain.
	slices.Sort(faults)
	faults = slices.Compact(faults)
	v.faults[name] = faults
	return faults, nil
}

func (v *view) rangeElements(set string) ([]nft.Element, error) {
	elements, err := v.table.Elements(v.conn, set)
	// nft adds an end at address zero when it loads a set.
	return slices.DeleteFunc(elements, func(e nft.Element) bool { return e.EndsInterval && e.Addr().IsUnspecified() }), err
}

func (v *view) setFaults(s *plan.Set) ([]string, error) {
	if s == nil || s.IsLearnt() {
		return nil, nil
	}
	name := setName(s)
	if faults, compared := v.faults[name]; compared {
		return faults, nil
	}
	elements, err := v.rangeElements(name)
	if err != nil {
		return nil, err
	}
	got := make(map[nft.Element]bool, len(elements))
	for _, e := range elements {
		got[e] = true
	}
	want := intervalElements(s)
	var faults []string
	if i := slices.IndexFunc(want, func(e nft.Element) bool { return !got[e] }); i >= 0 {
		faults = []string{fmt.Sprintf("set %s lacks the range at %s", name, want[i].Addr())}
	} else if len(got) > len(want) {
		faults = []string{"set " + name + " holds ranges that are not ours"}
	}
	v.faults[name] = faults
	return faults, nil
}
