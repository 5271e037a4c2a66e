// Package nftables is the native back end: one inet table, written over netlink.
package nftables

import (
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// Ours returns the table that holds our rules.
func Ours() nft.TableID { return nft.TableID{Family: unix.NFPROTO_INET, Name: "cni_ip_masq"} }

const epochPrefix = "epoch_"

// Table is the nftables back end.
type Table struct {
	Conn *nfnetlink.Conn
}

// Add implements backend.Table with a few lookups and one transaction, which
// deletes nothing and so does not make the socket's close wait.
func (t Table) Add(e *backend.Entry, s backend.Stamp) (backend.Stamp, error) {
	if s.Epoch == "" || !t.holds(s) {
		return s, backend.ErrReadFirst
	}
	if e == nil {
		return s, nil
	}
	if e.Hooks()&^s.Hooks() != 0 {
		return s, backend.ErrReadFirst
	}
	b := addition{Batch: nft.Batch{Table: Ours()}, conn: t.Conn, met: map[string]bool{}}
	for _, a := range e.Addresses {
		for _, chain := range a.Program {
			if !b.addProgram(chain) {
				return s, backend.ErrReadFirst
			}
		}
	}
	if len(b.newLearnt) > 0 {
		b.fillNewSets(e)
	}
	for _, p := range elementsOf(e) {
		b.AddElements(p.set, []nft.Element{p.Element})
	}
	if err := b.Commit(t.Conn); err != nil {
		// Most likely the address is taken. A reading will say so if not.
		return s, backend.ErrReadFirst
	}
	s.Last = e.Addresses[0].Addr
	return s, nil
}

// addition is a batch that adds to the table what it lacks.
type addition struct {
	nft.Batch
	conn *nfnetlink.Conn
	met  map[string]bool
	// newLearnt names the learnt sets that the batch makes.
	newLearnt []string
}

// addProgram takes a chain that is there to have all that it leads to, since
// the kernel lets none of that go. It is false for one that has been damaged.
func (b *addition) addProgram(c *plan.Chain) bool {
	if c == nil || b.met[chainName(c)] {
		return true
	}
	name := chainName(c)
	b.met[name] = true
	if has, err := Ours().HasChain(b.conn, name); has || err != nil {
		return len(Ours().Targets(b.conn, name)) == len(c.Rules)
	}
	for _, r := range c.Rules {
		if !b.addRanges(r.ToSet) || !b.addPool(r.Pool) || !b.addProgram(r.Chain) {
			return false
		}
	}
	b.AddChain(name)
	b.AddRules(name, chainRules(c))
	return true
}

func (b *addition) addRanges(s *plan.Set) bool {
	if s == nil || b.met[setName(s)] {
		return true
	}
	name := setName(s)
	b.met[name] = true
	has, err := Ours().HasSet(b.conn, name)
	switch {
	case has:
	case s.IsLearnt():
		addLearntSet(&b.Batch, s)
		b.newLearnt = append(b.newLearnt, name)
	default:
		b.AddSet(rangeSet(name, s.Family))
		b.AddElements(name, intervalElements(s))
	}
	return err == nil
}

// holds checks the stamp. What cannot be read counts as gone.
func (t Table) holds(s backend.Stamp) bool {
	if state, _ := Ours().State(t.Conn); state != nft.Awake {
		return false
	}
	if inEpoch, _ := Ours().HasChain(t.Conn, epochPrefix+s.Epoch); !inEpoch {
		return false
	}
	if witnessed, _ := Ours().HasElement(t.Conn, mapName(plan.Early, plan.FamilyOf(s.Last)), string(s.Last.AsSlice())); !witnessed {
		return false
	}
	return !slices.ContainsFunc(s.Hooks().All(), func(hook plan.Hook) bool {
		chain, _ := Ours().Chain(t.Conn, hook.String())
		return chainShapeFault(chain) != "" || !t.hasRules(hook.String(), len(hookRules(hook)))
	})
}

func (t Table) hasRules(chain string, n int) bool {
	return len(Ours().Targets(t.Conn, chain)) == n
}
