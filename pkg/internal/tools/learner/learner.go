// Package learner is the watcher's part in hosts. It holds each DNS reply to a container
// whose policy has some, until the kernel knows the reply's addresses for that container.
package learner

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/dnshold"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Learner serves one dataDir. While no policy has hosts it opens nothing, and sleeps.
type Learner struct {
	dataDir      string
	podResolvers []netip.Addr
	log          *slog.Logger
	stale        chan struct{}
	scope        atomic.Pointer[scope]
	isIdle       atomic.Bool
}

// New touches nothing. podResolvers are trusted as the node's own are.
func New(dataDir string, podResolvers []netip.Addr, log *slog.Logger) *Learner {
	return &Learner{dataDir: dataDir, podResolvers: podResolvers, log: log, stale: make(chan struct{}, 1)}
}

// Reconfigure has the policies read again soon, unless a sync has just found that none has hosts. It never waits.
func (l *Learner) Reconfigure(synced []*config.Settings) {
	hasHosts := func(s *config.Settings) bool { return len(s.Hosts()) > 0 }
	if len(synced) > 0 && !slices.ContainsFunc(synced, hasHosts) && l.isIdle.Load() {
		return
	}
	select {
	case l.stale <- struct{}{}:
	default:
	}
}

// Run returns when ctx has ended, and the queue is given up.
func (l *Learner) Run(ctx context.Context) {
	var stop func()
	for ctx.Err() == nil {
		l.isIdle.Store(false)
		s, err := l.readScope()
		switch {
		case len(s.hosts) > 0:
			l.scope.Store(s)
			if stop == nil {
				stop = l.start(ctx)
			}
		case err == nil && stop != nil: // the sync tells of an error
			stop()
			stop = nil
			if err := (learnt.Store{Dir: l.dataDir}).Clear(); err != nil {
				l.log.Warn("cannot remove the addresses that were learnt for hosts", "error", err)
			}
		}
		l.isIdle.Store(stop == nil && err == nil)
		select {
		case <-ctx.Done():
		case <-l.stale:
		}
	}
	if stop != nil {
		stop()
	}
}

func (l *Learner) start(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { l.serve(ctx) })
	return func() { cancel(); running.Wait() }
}

// serve tries again after a failure: the watcher that this one replaces may still have the queue.
func (l *Learner) serve(ctx context.Context) {
	const again = 500 * time.Millisecond
	for said := ""; ctx.Err() == nil; {
		kernel, err := dnshold.Watch(l.dataDir)
		if err == nil {
			l.log.Info("learning the addresses of hosts")
			err = newSession(l, kernel).run(ctx)
			kernel.Close()
		}
		if err != nil && err.Error() != said {
			said = err.Error()
			l.log.Error("cannot read containers' DNS replies, so their lookups of the names in hosts fail, unless another ip-masq sync --watch reads them", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(again):
		}
	}
}

func (l *Learner) host() inventory.Host {
	return inventory.NewHost(l.dataDir, logging.ForCommand(slog.New(slog.DiscardHandler)))
}

// scope is what the node's policies asked for at the last sync. A container that has started since is found by its address.
type scope struct {
	hosts     policy.Hosts
	resolvers []netip.Addr
	// shared holds each set that may be in the kernel for the watcher's own lookups.
	shared []dnshold.Target
	askers []netip.Addr
}

func (l *Learner) readScope() (*scope, error) {
	s, host := &scope{}, l.host()
	networks, err := host.Revisions.Networks()
	for _, network := range networks {
		if good, err := host.Revisions.LastGood(network); err == nil {
			s.add(network, good.Settings)
		}
	}
	if len(networks) == 0 {
		// To be ready for the first container.
		if usual, err := host.Revisions.Current(revisions.NodeNetwork, []byte("{}"), false); err == nil {
			s.add(revisions.NodeNetwork, usual.Settings)
		}
	}
	if err != nil {
		return s, err
	}
	node, err := host.Take()
	if err != nil || node.State.DNS.Content == "" {
		return s, err
	}
	live, err := node.Live()
	added := map[[2]string]bool{}
	for _, m := range node.Members(live...) {
		if !m.Policy.HasHosts() {
			continue
		}
		s.askers = append(s.askers, m.Record.Owned()...)
		if id := [2]string{m.Record.Network, m.Revision.ID}; !added[id] {
			added[id] = true
			s.add(m.Record.Network, m.Revision.Settings)
		}
	}
	return s, err
}

func (s *scope) add(network string, settings *config.Settings) {
	for entry := range settings.SNATEntries() {
		if len(entry.Hosts) == 0 {
			continue
		}
		for _, f := range plan.Families() {
			_, set := plan.LearntSets(network, f, entry.Hosts)
			if !slices.ContainsFunc(s.shared, func(t dnshold.Target) bool { return t.Set.Hash == set.Hash && t.Set.Family == f }) {
				s.shared = append(s.shared, dnshold.Target{Set: set})
			}
		}
	}
	s.hosts = policy.JoinHosts([]policy.SNAT{{Hosts: s.hosts}, {Hosts: settings.Hosts()}})
	s.resolvers = append(s.resolvers, settings.Resolvers...)
}
