package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/holding"
)

// rank says how good a holder a Node would be, the best first.
type rank int

const (
	ready rank = iota
	cordoned
	// unfit is still better than nobody: its check may pass only from the floating address.
	unfit
	barred
)

// situation is what the node knows just before it reads or writes the Lease.
type situation struct {
	holding.Post
	// selection is nil if it is not known.
	selection *facts.Selection
}

// rankOf is all that can be known of another Node.
func (s situation) rankOf(nodeName string) rank {
	switch node, selected := s.selection.Node(nodeName); {
	case s.selection != nil && !selected:
		return barred
	case node.Cordoned:
		return cordoned
	}
	return ready
}

func (s situation) ownRank(nodeName string) (r rank, why string) {
	switch r = s.rankOf(nodeName); {
	case r == barred:
		return barred, "it is not selected"
	case s.selection == nil && !s.Holds:
		return barred, "the gateway's Nodes are not known yet"
	case s.Unable != "":
		return barred, s.Unable
	case s.Unfit != "":
		return unfit, s.Unfit
	}
	return r, ""
}

// lock is client-go's, with what an address needs: it refuses some takeovers, hastens
// others, and tells the watcher of each result. Only the elector's goroutine uses it.
type lock struct {
	resourcelock.Interface
	*Elections
	address netip.Addr
	// holder is the one that the Lease last named; "" if it is released or missing.
	holder string
	// written is when this node last began a write that named it.
	written time.Time
}

func (l *lock) situation() (s situation, err error) {
	posts, err := l.Holder.Posts()
	i := slices.IndexFunc(posts, func(p holding.Post) bool { return p.Address == l.address })
	if i < 0 {
		return s, cmp.Or(err, errors.New("the gateway has gone from this node"))
	}
	s.Post = posts[i]
	s.selection, _ = l.Cluster.Selection(s.Selector) // doctor tells of a damaged file
	return s, nil
}

// Get shows a cordoned holder's Lease as released, if this node is a better one.
func (l *lock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	switch {
	case apierrors.IsNotFound(err):
		l.holder, record = "", nil
	case err != nil:
		return nil, nil, err
	default:
		l.holder = record.HolderIdentity
	}
	s, unknown := l.situation()
	if unknown != nil {
		return nil, nil, unknown
	}
	isAnothers := l.holder != "" && l.holder != l.NodeName
	selectsNone := s.selection != nil && s.selection.Count == 0
	if s.Holds && (isAnothers || selectsNone) {
		if err := l.Holder.Leave(l.address); err != nil {
			return nil, nil, err
		}
	}
	// A deselected holder releases the Lease itself. While an edit of the selector
	// is on its way, two Nodes may each take the other for deselected.
	if own, _ := s.ownRank(l.NodeName); isAnothers && own == ready && s.rankOf(l.holder) == cordoned {
		record.HolderIdentity = ""
	}
	return record, raw, err
}

// Create is for a Lease that is new or was deleted, so any host may have the address.
func (l *lock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	s, err := l.situation()
	if err == nil {
		err = l.awaitTurn(ctx, s, true)
	}
	if err != nil {
		return err
	}
	return l.write(ctx, l.Interface.Create, record)
}

// Update is called to renew the Lease, and to take one that is released or has run out.
func (l *lock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	s, err := l.situation()
	if err != nil {
		return err
	}
	own, why := s.ownRank(l.NodeName)
	switch {
	case l.holder != l.NodeName:
		return l.takeOver(ctx, s, record)
	case own >= unfit:
		return l.release(ctx, record, why)
	case s.Holds && time.Since(l.written) < renewInterval:
		return nil
	}
	return l.write(ctx, l.Interface.Update, record)
}

func (l *lock) takeOver(ctx context.Context, s situation, record resourcelock.LeaderElectionRecord) error {
	own, _ := s.ownRank(l.NodeName)
	// A Lease also runs out when the API server or the holder's pod is away.
	former := l.holder
	mayBeServing := former != "" && s.rankOf(former) <= own
	if err := l.awaitTurn(ctx, s, mayBeServing); err != nil {
		return err
	}
	if err := l.write(ctx, l.Interface.Update, record); err != nil {
		return err
	}
	if former != "" && l.Replaced != nil {
		go l.Replaced(context.WithoutCancel(ctx), former)
	}
	return nil
}

// awaitTurn returns why the node must not take the Lease. It leaves better Nodes the time to be first.
func (l *lock) awaitTurn(ctx context.Context, s situation, needsSilence bool) error {
	own, why := s.ownRank(l.NodeName)
	switch {
	case own == barred, own == unfit && s.Holds:
		return fmt.Errorf("this node is not a candidate for %s: %s", l.address, why)
	case s.Holds:
		return nil
	case needsSilence || own == unfit:
		answered, err := l.Holder.Answered(l.address)
		if err != nil {
			return fmt.Errorf("cannot tell whether a host has %s: %w", l.address, err)
		}
		if answered {
			return fmt.Errorf("a host answers ARP for %s, so it keeps the address", l.address)
		}
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(time.Duration(own) * deference):
		return nil
	}
}

func (l *lock) write(ctx context.Context, write func(context.Context, resourcelock.LeaderElectionRecord) error, record resourcelock.LeaderElectionRecord) error {
	// No later holder's write can have begun before this one.
	began := time.Now()
	if err := write(ctx, record); err != nil {
		return err
	}
	l.holder, l.written = l.NodeName, began
	if err := l.Holder.Hold(l.address, began); err != nil {
		return errors.Join(err, l.release(ctx, record, "it cannot take the address"))
	}
	return nil
}

// release always returns an error, since the Lease is not renewed. The address stays until another takes it.
func (l *lock) release(ctx context.Context, record resourcelock.LeaderElectionRecord, why string) error {
	record.HolderIdentity = ""
	if err := l.Interface.Update(ctx, record); err != nil {
		return err
	}
	l.holder = ""
	return fmt.Errorf("this node has released the Lease of %s: %s", l.address, why)
}
