package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"ip-masq/integration/lab"
)

// world is one node and everyone who uses it.
type world struct {
	wanted options
	counts
	backend lab.Backend
	node    *lab.Node
	// gateway is nil unless that is wanted.
	gateway *lab.Node
	workers []*worker
	// residents live from boot to reboot, and no operation names them.
	residents []*slot

	// A flush is over when an ADD that started after it has ended. A restore counts as one too.
	flushing                    sync.Mutex
	flushesBegun, flushesOver   atomic.Int64
	restoresBegun, restoresOver atomic.Int64
	// editing guards the policy file.
	editing sync.Mutex
}

const operationsPerBoot = 500

func soak(ctx context.Context, backend lab.Backend, o options) (_ *counts, err error) {
	w := &world{wanted: o, backend: backend}
	if w.node, err = lab.NewNode(backend.Iptables); err != nil {
		return &w.counts, err
	}
	defer func() { err = errors.Join(err, w.node.Close()) }()
	if err := w.wrapPortmap(); err != nil {
		return &w.counts, err
	}
	if o.gateways {
		if w.gateway, err = startGateway(); w.gateway != nil {
			defer func() { err = errors.Join(err, w.gateway.Close()) }()
		}
		if err != nil {
			return &w.counts, err
		}
	}
	if backend.NoComments {
		if err := w.node.RemoveCommentMatch(); err != nil {
			return &w.counts, err
		}
	}
	for i := range o.workers {
		w.workers = append(w.workers, newWorker(w, i))
	}

	// Even a short run has a reboot of each kind.
	const fewestBoots = 3
	boots := max(fewestBoots, o.operations/operationsPerBoot)
	for boot := int64(1); ; boot++ {
		if err := w.runBoot(ctx, o.operations*boot/boots, o.kills*boot/boots); err != nil {
			return &w.counts, err
		}
		if boot == boots {
			return &w.counts, w.drain()
		}
		if boots > fewestBoots {
			fmt.Printf("%s: %d of %d operations\n", backend.Name, w.operations.Load(), o.operations)
		}
		if err := w.reboot(boot%2 == 0); err != nil {
			return &w.counts, err
		}
	}
}

// runBoot works until the counts have reached these totals.
func (w *world) runBoot(ctx context.Context, operations, kills int64) error {
	if err := cmp.Or(w.joinGateway(), w.startResidents()); err != nil {
		return err
	}
	group, working := errgroup.WithContext(ctx)
	var busy atomic.Int64
	busy.Store(int64(len(w.workers)))
	for _, worker := range w.workers {
		group.Go(func() error {
			defer busy.Add(-1)
			for working.Err() == nil && (w.operations.Load() < operations || w.kills.Load() < kills) {
				if err := worker.step(w.kills.Load() < kills); err != nil {
					return err
				}
			}
			return worker.settle()
		})
	}
	group.Go(func() error {
		for ; busy.Load() > 0; time.Sleep(20 * time.Millisecond) {
			s := w.residents[rand.IntN(len(w.residents))]
			if err := errors.Join(w.verify(s, rand.IntN(len(destinations))), w.verifyPort(s.port, s, rand.IntN(2) == 0)); err != nil {
				return err
			}
		}
		return nil
	})
	if err := cmp.Or(group.Wait(), context.Cause(ctx)); err != nil {
		return err
	}
	return w.audit()
}

func (w *world) startResidents() error {
	w.residents = nil
	for i, p := range policies[:3] {
		s := &slot{id: fmt.Sprint("resident", i), policy: p}
		if err := w.start(s, 2+i, firstPort+hostPort(i)); err != nil {
			return err
		}
		if err := w.node.Plugin(w.ourAdd(s, p)).Err(); err != nil {
			return fmt.Errorf("ADD of %s: %w", s.id, err)
		}
		if err := errors.Join(w.callPortmap("ADD", s), s.container.Listen(lab.Port)); err != nil {
			return err
		}
		s.published = true
		w.residents = append(w.residents, s)
	}
	return nil
}

// undisturbed runs f, and reports whether no flush was in progress meanwhile.
func (w *world) undisturbed(f func()) bool {
	over := w.flushesOver.Load()
	f()
	return w.flushesBegun.Load() == over
}

func (w *world) verify(s *slot, destination int) (err error) {
	if !w.undisturbed(func() { err = s.verify(destination) }) {
		w.unjudgedConnections.Add(1)
		return nil
	}
	w.connections.Add(1)
	return err
}

func (w *world) running() []*slot {
	running := append([]*slot{}, w.residents...)
	for _, worker := range w.workers {
		for _, s := range worker.slots {
			if s.container != nil {
				running = append(running, s)
			}
		}
	}
	return running
}

// audit compares the quiet node with the model: after a sweep, the running
// containers have their policies and ports, and no one else has a record or a rule.
func (w *world) audit() error {
	if err := w.node.Tool("gc").Err(); err != nil {
		return fmt.Errorf("ip-masq gc: %w", err)
	}
	running, addresses := w.running(), map[string]bool{}
	for _, s := range running {
		addresses[s.container.V4()], addresses[s.container.V6()] = true, true
		for destination := range destinations {
			if err := w.verify(s, destination); err != nil {
				return errors.Join(err, w.check(s))
			}
		}
		if err := w.check(s); err != nil {
			return err
		}
	}
	for _, worker := range w.workers {
		for _, p := range worker.ports {
			if err := errors.Join(worker.verifyOwnPort(p, false), worker.verifyOwnPort(p, true)); err != nil {
				return err
			}
		}
	}
	records, err := w.node.Records()
	if err != nil || len(records) != len(running) {
		return errors.Join(err, fmt.Errorf("%d records for %d containers", len(records), len(running)))
	}
	return w.expectRulesOnlyFor(addresses)
}

func (w *world) check(s *slot) error {
	if err := w.node.Plugin(s.container.Call("CHECK", w.network(s.policy))).Err(); err != nil {
		return fmt.Errorf("CHECK of %s on the quiet node: %w", s.id, err)
	}
	return nil
}

func (w *world) expectRulesOnlyFor(addresses map[string]bool) error {
	rules, err := w.node.Rules()
	for _, address := range containerAddress.FindAllString(rules, -1) {
		if !addresses[address] {
			return fmt.Errorf("a rule for %s is left, which no container has", address)
		}
	}
	return err
}

var containerAddress = regexp.MustCompile(`(10\.244\.1\.|fd00:244:1::)[1-9]\d*`)

// reboot ends every container with no DEL, and loses the leases as Nomad does.
func (w *world) reboot(restoreRules bool) error {
	restore, err := w.node.SaveAllRules()
	if err != nil {
		return err
	}
	for _, worker := range w.workers {
		worker.loseAll(restoreRules)
	}
	w.reboots.Add(1)
	if err := w.node.Reboot(); err != nil {
		return err
	}
	if err := w.node.Sh("rm -r /var/lib/cni/networks"); err != nil || !restoreRules {
		return err
	}
	return restore()
}

func (w *world) drain() error {
	for _, s := range w.running() {
		if s.port != noPort {
			if err := w.callPortmap("DEL", s); err != nil {
				return err
			}
		}
		if err := s.container.Del(w.network(s.policy)); err != nil {
			return fmt.Errorf("the last DEL of %s: %w", s.id, err)
		}
	}
	leftovers, err := w.node.Leftovers()
	if len(leftovers) > 0 {
		return fmt.Errorf("left after the last DEL:\n%s", strings.Join(leftovers, "\n"))
	}
	return errors.Join(err, w.expectRulesOnlyFor(nil))
}
