package flows

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/egress"
)

// promptly is how soon an event must be read for its owner to be taken as certain.
const promptly = time.Second

// Event is one line of --follow, or of the flow log. It has a Flow or a Gap.
type Event struct {
	Time time.Time `json:"time"`
	Kind Kind      `json:"event"`
	*Flow
	*Gap
}

// Kind tells the two apart.
type Kind string

// The kinds of Event.
const (
	KindFlow Kind = "flow"
	KindLost Kind = "lost"
)

// Gap is a time, up to its event's, from which connections may be missing.
type Gap struct {
	Since time.Time `json:"since,omitzero"`
	// Lines is the number that were lost, where that is known.
	Lines  int    `json:"lines,omitempty"`
	Reason string `json:"reason"`
}

func gapSince(since time.Time, reason string) Event {
	return Event{Time: time.Now().UTC(), Kind: KindLost, Gap: &Gap{Since: since.UTC(), Reason: reason}}
}

// Follow passes each new connection of a container to visit, and each gap,
// until ctx ends. It calls ready once it listens.
func Follow(ctx context.Context, n *inventory.Snapshot, ready func(), visit func(Event)) error {
	f, err := newFollower(n)
	if err != nil {
		return err
	}
	defer f.events.Close()
	ready()
	for err == nil && ctx.Err() == nil {
		err = f.next(visit)
	}
	return err
}

type follower struct {
	events         *conntrack.Events
	owners         recentOwners
	onlyTranslated bool
	// toldLate is the start of the last delay that was told of.
	toldLate time.Time
	// paths is the node's layout as it was at pathsRead.
	paths     *egress.Layout
	pathsRead time.Time
	// sources is what was learnt of the node's addresses since sourcesRead.
	sources     sources
	sourcesRead time.Time
}

func newFollower(n *inventory.Snapshot) (*follower, error) {
	events, err := conntrack.Listen()
	return &follower{events: events, owners: recentOwners{node: n, emptied: time.Now(), byAddress: map[netip.Addr]*owner{}}}, err
}

// next returns within a tenth of a second.
func (f *follower) next(visit func(Event)) error {
	err := f.events.Next(func(entry conntrack.Flow) {
		if !f.onlyTranslated || entry.Reply.Destination.Addr() != entry.Original.Source.Addr() {
			f.attribute(entry, visit)
		}
	})
	if errors.Is(err, conntrack.ErrLost) {
		visit(gapSince(f.events.Drained, err.Error()))
		return nil
	}
	return err
}

func (f *follower) attribute(entry conntrack.Flow, visit func(Event)) {
	earliest, now := f.events.Drained, time.Now()
	late := now.Sub(earliest) > promptly
	o := f.owners.find(entry.Original.Source.Addr(), earliest, now)
	if flow := flowOf(o, f.pathsFor(entry, now), f.sourcesAt(now), entry); flow != nil {
		flow.Uncertain = late && o != nil && o.added.After(earliest)
		visit(Event{Time: now.UTC(), Kind: KindFlow, Flow: flow})
	} else if late && f.onlyTranslated && !f.toldLate.Equal(earliest) {
		f.toldLate = earliest
		visit(gapSince(earliest, "connections were read late, and some of their containers had gone by then"))
	}
}

func (f *follower) sourcesAt(now time.Time) sources {
	if now.Sub(f.sourcesRead) > promptly {
		f.sources, f.sourcesRead = sources{}, now
	}
	return f.sources
}

// pathsFor reads the layout again when that may be newer than it, and the flow has a mark.
func (f *follower) pathsFor(entry conntrack.Flow, now time.Time) *egress.Layout {
	if entry.Mark != 0 && (now.Sub(f.pathsRead) > promptly || f.pathsRead.Before(f.events.Drained) && passageOf(f.paths, entry) == nil) {
		node := f.owners.node
		// A state that is just being written reads as empty, and the last is then the better.
		f.paths, f.pathsRead = cmp.Or(node.Store().State(node.State.BootID).Paths, f.paths), now
	}
	return f.paths
}

// recentOwners finds owners while containers come and go. It asks the address
// index for every event, because an address may change hands at any moment.
type recentOwners struct {
	node      *inventory.Snapshot
	byAddress map[netip.Addr]*owner
	emptied   time.Time
}

// find returns the owner for an event that came between earliest and now.
func (c *recentOwners) find(addr netip.Addr, earliest, now time.Time) *owner {
	const kept = time.Hour
	key, known := c.node.Store().Claimant(addr), c.byAddress[addr]
	switch {
	case known != nil && key == known.key && now.Sub(known.read) < promptly:
		return known
	case known != nil && key == "" && earliest.Sub(known.read) < promptly:
		// A container's last events may be read after its DEL.
		return known
	case key == "":
		return nil
	}
	r, _ := c.node.Store().Load(key) // doctor reports a damaged record
	if r == nil || r.BootID != c.node.State.BootID || !slices.Contains(r.Owned(), addr) {
		return nil
	}
	// IPv6 addresses are seldom reused, and the node caches every policy it loads.
	if now.Sub(c.emptied) > kept {
		clear(c.byAddress)
		if fresh, err := inventory.Read(c.node.Store().Dir, slog.New(slog.DiscardHandler)); err == nil {
			c.node, c.emptied = fresh, now
		}
	}
	o := newOwner(c.node, r)
	o.read, c.byAddress[addr] = now, o
	return o
}
