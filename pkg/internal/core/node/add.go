package node

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/gap"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Request is an ADD.
type Request struct {
	Network, ContainerID, IfName string
	Result                       *types100.Result
	// Entry is our part of the conflist.
	Entry     []byte
	Wrapped   bool
	Container config.Container
	// Adopt is for a container that is running already. It keeps its flows, and
	// nothing happens if it has a live record.
	Adopt bool
	// Ports holds its port mappings, if our entry asks for them, which KnowsPorts says.
	Ports      []backend.HostPort
	KnowsPorts bool
	// Leases is host-local's store, if the caller knows it.
	Leases hostlocal.Store
}

// A longer entry is stored once, in its revision, and not in each record too.
const maxSpareEntry = 4 << 10

// Add gives an attachment its rules, replacing any that it had.
func (n *Node) Add(req Request) error {
	r := &records.Record{
		Attachment: names.Attachment{Network: req.Network, ContainerID: req.ContainerID, IfName: req.IfName},
		Container:  req.Container, Wrapped: req.Wrapped, Adopted: req.Adopt, DecidesTwice: req.Adopt, HostPorts: len(req.Ports) > 0,
	}
	if len(req.Entry) <= maxSpareEntry {
		r.Entry = req.Entry
	}
	if err := r.ReadResult(req.Result); err != nil {
		return err
	}
	a := addition{request: req, record: r}
	if err := a.awaitPolicy(n.host, &n.waiter); err != nil {
		return err
	}

	s, err := n.host.Begin("ADD " + req.ContainerID)
	if err != nil {
		return err
	}
	defer s.End()
	// A sync to a newer policy or to other labels may have come between, with or without a wait.
	if !n.host.Revisions.IsLastGood(r.Network, a.revision) {
		a.revision, err = n.host.Revisions.Current(req.Network, req.Entry, req.Wrapped)
	}
	if err != nil {
		return err
	}
	a.revision.Assign(r)
	s.LogTo(r.Log())
	s.Liveness.Stamp(r)
	r.Added, a.log = time.Now().UTC(), n.host.Logs.About(r.Attachment, r.Log())
	a.askIfFirst(s)
	a.learnServed(n.host.Facts)
	if err := a.decide(n.host.Revisions); err != nil {
		return err
	}
	return a.run(s)
}

// addition is one ADD.
type addition struct {
	request  Request
	record   *records.Record
	revision *revisions.Revision
	policy   policy.Policy
	log      *slog.Logger

	// old is the attachment's earlier record, and previousOwners the others
	// that had one of its addresses.
	old            *records.Record
	previousOwners []*records.Record
	// isNew is set if nothing is known of the attachment or its addresses.
	isNew bool
}

// awaitPolicy refuses what it can before the lock is taken.
func (a *addition) awaitPolicy(host session.Host, waiter *pods.Waiter) (err error) {
	store := host.Revisions
	if a.revision, err = store.Current(a.request.Network, a.request.Entry, a.request.Wrapped); err != nil {
		return err
	}
	a.learnServed(host.Facts)
	if err := waiter.Await(store, a.revision.Settings, a.record.Container, a.request.Adopt); err != nil {
		return err
	}
	return a.decide(store)
}

func (a *addition) decide(store *revisions.Store) (err error) {
	a.record.Container, err = pods.Describe(store, a.revision.Settings, a.record.Container)
	if err == nil {
		a.policy, err = a.revision.Settings.Policy(a.record.Container)
	}
	return err
}

func (a *addition) run(s *session.Session) (err error) {
	r := a.record
	a.old, err = s.Host.Records.Load(r.Key())
	if err != nil && !errors.Is(err, records.ErrCorrupt) {
		return err
	}
	a.isNew = a.old == nil && err == nil
	if first := s.FirstName(r); first != nil {
		a.log.Info("the interface keeps the policy that it has under another network's name", "first", first.Network)
		return s.Follow(first, r)
	}
	reason := "the container's record names it"
	running := a.old != nil && s.Liveness.IsLive(a.old)
	switch {
	case running && a.request.Adopt:
		return nil
	case running:
		r.Backend, r.Adopted, r.Shares = a.old.Backend, a.old.Adopted, a.old.Shares
		s.Host.Revisions.NoteChange(a.old, r)
	case a.request.Adopt && a.old != nil && s.Liveness.Elsewhere(a.old) != nil:
		return s.Liveness.Elsewhere(a.old)
	default:
		if r.Backend, reason, err = s.Rules.Choose(a.revision.Settings); err != nil {
			return err
		}
	}
	if len(s.State.Stamps) == 0 {
		s.State.Relay = s.Host.Stack.Relay()
	}
	r.Relay = s.State.Relay
	if err := s.Rules.CheckFeatures(r, a.revision.Settings, &a.policy); err != nil {
		return err
	}
	if err := a.findPreviousOwners(s); err != nil {
		return err
	}
	if err := s.Host.Revisions.MarkGood(r.Network, a.revision); err != nil {
		return err
	}
	if err := s.Host.Revisions.PutRanges(r.Container); err != nil {
		return err
	}
	if err := a.makeRoom(s); err != nil {
		return err
	}
	if err := a.write(s); err != nil {
		a.undo(s, err)
		return err
	}
	if s.State.NetNS == 0 {
		s.State.NetNS = r.NetNS
	}
	gap.NoteAdded(s.State, r, running || a.request.Adopt)
	a.warnAboutPolicy(s)
	a.log.Info("added", "addresses", r.Addrs(), "backend", r.Backend, "backendReason", reason, "comments", !r.Untagged(), "revision", r.Revision)
	a.lookAfterOthers(s)
	return nil
}

// findPreviousOwners marks each of our addresses as lost in the record that had it.
func (a *addition) findPreviousOwners(s *session.Session) error {
	for _, addr := range a.record.Addrs() {
		a.isNew = a.isNew && s.Host.Records.Claimant(addr) == ""
		owner, err := s.Host.Records.Owner(addr)
		if err != nil {
			return fmt.Errorf("address %s is claimed already: %w", addr, err)
		}
		if owner == nil || owner.Key() == a.record.Key() || s.Liveness.Elsewhere(owner) != nil {
			continue
		}
		live := s.Liveness.IsLive(owner)
		if live && (owner.Network != a.record.Network || a.request.Adopt) {
			return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("address %s belongs to live %s", addr, owner.Attachment),
				"give the networks subnets that do not overlap; if that container is gone, run ip-masq gc --container "+owner.ContainerID)
		}
		i := slices.IndexFunc(a.previousOwners, func(r *records.Record) bool { return r.Key() == owner.Key() })
		if i < 0 {
			i, a.previousOwners = len(a.previousOwners), append(a.previousOwners, owner)
		}
		a.previousOwners[i].Lost = append(a.previousOwners[i].Lost, addr)
		a.record.Shares = a.record.Shares || live || owner.Shares
	}
	return nil
}

// makeRoom takes away the rules and flows that the new rules would not replace by themselves.
func (a *addition) makeRoom(s *session.Session) error {
	removeElsewhere := func(r *records.Record) error {
		elsewhere := slices.DeleteFunc(r.RuleSets(), func(set backend.RuleSet) bool { return slices.Contains(a.record.RuleSets(), set) })
		return s.Rules.Reconcile(elsewhere, ruleset.Goal{Remove: []names.Key{r.Key()}})
	}
	var inherited []netip.Addr
	for _, owner := range a.previousOwners {
		inherited = append(inherited, owner.Lost...)
		err := s.Host.Records.Update(owner)
		if err == nil && s.Liveness.IsLive(owner) {
			err = s.Rules.Reconcile(owner.RuleSets(), ruleset.Goal{Records: []*records.Record{owner}})
		} else if err == nil {
			err = removeElsewhere(owner)
		}
		if err != nil {
			return err
		}
	}
	if a.old != nil {
		if err := removeElsewhere(a.old); err != nil {
			return err
		}
		if !s.Liveness.IsLive(a.old) {
			inherited = append(inherited, a.old.Addrs()...)
		}
	}
	if a.request.Adopt {
		return nil
	}
	// The last owner's bindings would otherwise carry the new one's packets.
	s.ForgetFlows(slices.DeleteFunc(inherited, func(addr netip.Addr) bool { return !slices.Contains(a.record.Addrs(), addr) }))
	if a.old != nil && a.request.Wrapped {
		// portmap and firewall are about to have their own ADD.
		return s.Host.Records.ForgetCalls(a.old.Key())
	}
	return nil
}

// write saves the record first, so that whatever a kill leaves can be found.
func (a *addition) write(s *session.Session) error {
	if err := s.Host.Records.Put(a.record, a.old); err != nil {
		return err
	}
	if err := s.Guard.Add(a.record, a.revision.Settings, a.isNew); err != nil {
		return err
	}
	if err := s.Rules.OpenPaths(a.record, a.revision, &a.policy); err != nil {
		return err
	}
	if a.isNew {
		return s.Rules.AddNew(a.record)
	}
	return s.Rules.Reconcile(a.record.RuleSets(), ruleset.Goal{Records: []*records.Record{a.record}})
}

// undo leaves a running container as it was, and of a new one nothing. After a
// time-out it leaves the kernel alone: a second wait would be as long.
func (a *addition) undo(s *session.Session, cause error) {
	s.Guard.Doubt()
	r, stalled := a.record, backend.Stalled(cause)
	var err error
	switch {
	case a.old != nil && s.Liveness.IsLive(a.old):
		if err = s.Host.Records.Put(a.old, r); err == nil && !stalled {
			err = s.Rules.Reconcile(slices.Concat(a.old.RuleSets(), r.RuleSets()), ruleset.Goal{Records: []*records.Record{a.old}})
		}
	// One rule set changes as a whole, so there the failure left nothing.
	case !stalled && s.Rules.Reconcile(r.RuleSets(), ruleset.Goal{Remove: []names.Key{r.Key()}}) == nil, len(r.RuleSets()) <= 1:
		if err = s.Host.Records.Remove(records.Removal{Key: r.Key(), Addrs: r.Addrs()}); err == nil && !stalled {
			_, err = s.Succeed(r)
		}
	default:
		markDead(s.Host, r, cause)
	}
	if err != nil {
		a.log.Warn("cannot undo the failed ADD; DEL or ip-masq sync will", "error", err)
	}
}

// warnAboutPolicy logs what is amiss with a revision that is in use all the same.
func (a *addition) warnAboutPolicy(s *session.Session) {
	if len(a.record.Addresses) == 0 {
		a.log.Warn("prevResult gives this interface no address, so the container has no policy; list ip-masq after the plugin that gives it one")
	}
	if pods.NeedsRanges(s.Host.Revisions, a.revision.Settings, a.record.Container) && a.record.Container.IsPod() && a.record.Container.Ranges == nil {
		a.log.Warn(pods.NoRanges)
	}
	if a.revision.Fault != nil {
		s.State.PolicyErrors++
		a.log.Error("a policy file is bad, so the last good policy stays in force", "error", a.revision.Fault)
	}
	if a.revision.Fresh {
		for _, warning := range a.revision.Warnings {
			a.log.Warn(warning.String())
		}
	}
	for _, entry := range a.policy.SNAT {
		if (a.revision.Fresh || entry.Layer != policy.NetworkLayer) && entry.To.IsValid() && !links.IsLocal(entry.To) {
			a.log.Warn("the node does not hold this snat address; replies come back only if it is routed here", "to", entry.To)
		}
	}
}
