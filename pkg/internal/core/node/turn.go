package node

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
)

// turn is one hold of the node lock, with all that may be cached during it.
type turn struct {
	*Node
	lock     *nodelock.Lock
	readOnly bool
	bootID   string
	state    *records.State

	conn  nfnetlink.Conn
	tools map[backend.RuleSet]*xtables.Tool
	views map[backend.RuleSet]backend.View
	sets  plan.Sets

	// flows is the deletion of conntrack entries, which runs beside the rest.
	flows    sync.WaitGroup
	flowConn nfnetlink.Conn
	// lostRules is set once a place was found flushed or restored.
	lostRules bool
}

// begin takes the lock for a change.
func (n *Node) begin(purpose string) (*turn, error) {
	lock, err := nodelock.Take(n.store.Dir, purpose)
	if err != nil {
		return nil, err
	}
	return n.newTurn(lock, false)
}

// beginReading waits for changes to end, and itself changes nothing.
func (n *Node) beginReading() (*turn, error) {
	lock, err := nodelock.Share(n.store.Dir)
	if err != nil {
		return nil, err
	}
	return n.newTurn(lock, true)
}

// peek is beginReading without the wait, for answers that may be a moment old.
func (n *Node) peek() (*turn, error) { return n.newTurn(&nodelock.Lock{}, true) }

func (n *Node) newTurn(lock *nodelock.Lock, readOnly bool) (*turn, error) {
	bootID, err := records.BootID()
	if err != nil {
		lock.Release()
		return nil, err
	}
	return &turn{
		Node: n, lock: lock, readOnly: readOnly, bootID: bootID, state: n.store.State(bootID),
		tools: map[backend.RuleSet]*xtables.Tool{}, views: map[backend.RuleSet]backend.View{},
	}, nil
}

// end releases the lock before the two waits that do not need it.
func (t *turn) end() {
	if !t.readOnly {
		if err := t.store.SaveState(t.state); err != nil {
			t.log.Warn("the next call will have to read all rules", "error", err)
		}
	}
	t.lock.Release()
	t.conn.Close()
	t.flows.Wait()
	t.flowConn.Close()
}

func currentNetNS() uint64 {
	var stat unix.Stat_t
	_ = unix.Stat("/proc/self/ns/net", &stat)
	return stat.Ino
}

// inNodeNamespace guards the operator's commands. From another namespace every
// container's link would look gone, and every rule missing.
func (t *turn) inNodeNamespace() error {
	if here := currentNetNS(); t.state.NetNS != 0 && here != 0 && here != t.state.NetNS && len(t.state.Stamps) > 0 {
		return fmt.Errorf("the containers in %s belong to network namespace %d, and this is %d; run the command there (nsenter, or hostNetwork: true)",
			t.store.Dir, t.state.NetNS, here)
	}
	return nil
}

func (t *turn) tool(place backend.RuleSet) (*xtables.Tool, error) {
	if tool := t.tools[place]; tool != nil {
		return tool, nil
	}
	program, err := t.state.Programs.Find(place.Backend, place.Family)
	if err != nil {
		return nil, err
	}
	t.tools[place] = &xtables.Tool{Program: program, NodeLock: t.lock.File}
	return t.tools[place], nil
}

func (t *turn) table(place backend.RuleSet) (backend.Table, error) {
	if place.Backend == backend.NFTables {
		return nftables.Table{Conn: &t.conn}, nil
	}
	tool, err := t.tool(place)
	return iptables.Table{Tool: tool, Conn: &t.conn}, err
}

func (t *turn) view(place backend.RuleSet) (backend.View, error) {
	if view := t.views[place]; view != nil {
		return view, nil
	}
	table, err := t.table(place)
	if err != nil {
		return nil, err
	}
	view, err := table.Read()
	if err != nil {
		return nil, err
	}
	t.views[place] = view
	return view, nil
}

// forget makes the next look at a place read the kernel again.
func (t *turn) forget(place backend.RuleSet) {
	delete(t.views, place)
	if tool := t.tools[place]; tool != nil {
		tool.Forget()
	}
}

// hasNAT reports, with no child process, whether a place has a table to read.
// For nftables that is our own.
func (t *turn) hasNAT(place backend.RuleSet) (bool, error) {
	switch place.Backend {
	case backend.NFTables:
		return nftables.Ours().Exists(&t.conn)
	case backend.IPTablesNFT:
		return iptables.InNFTables(place.Family, "nat").Exists(&t.conn)
	default:
		return xtables.LegacyHasNAT(place.Family), nil
	}
}

// mayHoldOurs is hasNAT, made sharper where the kernel can say more.
func (t *turn) mayHoldOurs(place backend.RuleSet) (bool, error) {
	if place.Backend != backend.IPTablesNFT {
		return t.hasNAT(place)
	}
	nat := iptables.InNFTables(place.Family, "nat")
	if has, err := nat.HasChain(&t.conn, iptables.NodeChain); has || err != nil {
		return has, err
	}
	return nat.HasChain(&t.conn, iptables.ProbeChain)
}

// placesWhere lists the places that pass a test and that we have the means to read.
func (t *turn) placesWhere(test func(backend.RuleSet) (bool, error)) ([]backend.RuleSet, error) {
	var errs []error
	places := slices.DeleteFunc(backend.RuleSets(), func(place backend.RuleSet) bool {
		passes, err := test(place)
		if passes {
			// Someone else's table, on a node without its program, is not our concern.
			if _, err = t.table(place); errors.Is(err, xtables.ErrNoProgram) && t.state.Stamp(place).Epoch == "" {
				return true
			}
		}
		errs = append(errs, err)
		return !passes || err != nil
	})
	return places, errors.Join(errs...)
}
