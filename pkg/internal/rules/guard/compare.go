package guard

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/linux/nft"
)

// Missing implements Kernel.
func (t Tables) Missing(d Desired, stamp Stamp) (faults []string, err error) {
	c := d.contents()
	for _, table := range t.of(stamp) {
		found, err := t.missingIn(table, c)
		if err != nil {
			return nil, err
		}
		for _, fault := range found {
			faults = append(faults, fmt.Sprintf("table %s %s", table, fault))
		}
	}
	slices.Sort(faults)
	return faults, nil
}

func (t Tables) missingIn(table nft.TableID, c contents) (faults []string, err error) {
	damage, err := t.damage(table)
	if damage != "" || err != nil {
		return []string{damage}, err
	}
	for _, s := range sets(table.Family) {
		if s.Name == containerSet {
			continue // its comments depend on attachments that were not asked about
		}
		held, err := table.Elements(t.conn, s.Name)
		if err != nil {
			return nil, err
		}
		for _, e := range without(c[s.Name], held) {
			faults = append(faults, "lacks "+describe(s, e)+" in set "+s.Name)
		}
	}
	return faults, nil
}

// damage says how a table, its elements aside, is not as create makes it, or gives "".
func (t Tables) damage(table nft.TableID) (string, error) {
	if state, err := table.State(t.conn); state != nft.Awake {
		return "is missing or dormant", err
	}
	heldSets, err := table.Sets(t.conn)
	if err != nil {
		return "", err
	}
	for _, s := range sets(table.Family) {
		if !slices.Contains(heldSets, s) {
			return "has lost its set " + s.Name, nil
		}
	}
	rules, err := table.Rules(t.conn, "")
	if err != nil {
		return "", err
	}
	heldRules := map[string][]nft.Exprs{}
	for _, rule := range rules {
		heldRules[rule.Chain] = append(heldRules[rule.Chain], rule.Exprs)
	}
	for _, c := range chains(table.Family) {
		held, err := table.Chain(t.conn, c.name)
		if err != nil {
			return "", err
		}
		if held.Hook != c.hook || held.Drops || !slices.EqualFunc(heldRules[c.name], c.rules, nft.Exprs.Equal) {
			return "has a changed chain " + c.name, nil
		}
		delete(heldRules, c.name)
	}
	if len(heldRules) > 0 {
		return "has rules that are not ours", nil
	}
	return "", nil
}
