// Package daemon is what runs for long on a node: a loop that syncs whenever the kernel
// tells of a reason to, and beside it the learning of hosts, the flow log, the gateways' checks and the periodic doctor.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/base/clock"
	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/served"
	flowtool "ip-masq/pkg/internal/tools/flows"
	"ip-masq/pkg/internal/tools/health"
	"ip-masq/pkg/internal/tools/learner"
)

const (
	// A round waits for the rest of a burst, and files must stand still for as long.
	settle = 100 * time.Millisecond
	// For iptables-legacy, which has no events, and for a node that is out of inotify watches.
	poll            = 200 * time.Millisecond
	defaultInterval = time.Minute
	// A retry waits twice as long as the last, unless that one mended something.
	firstRetry, lastRetry = 200 * time.Millisecond, 5 * time.Second
	// Longer than a gateway keeps its role without its address.
	addressGrace = 20 * time.Second
	// Longer than a sync that waits out every lock.
	stuckAfter = 5 * time.Minute
)

// Daemon keeps one node in sync.
type Daemon struct {
	DataDir    string
	FlushFlows bool
	Log        *slog.Logger
	// Synced, unless nil, is called after each sync. A change to one of Files starts one.
	Synced func()
	Files  []string
	// PodResolvers holds those of the DaemonSet's pod, which are trusted as the node's are.
	PodResolvers []netip.Addr

	recorder flowtool.Recorder
	learner  *learner.Learner
	jobs     sync.WaitGroup
	// busySince is nil between rounds.
	busySince atomic.Pointer[time.Time]
	doubts    served.Doubts
	// said holds the last sync's complaints, which are not repeated.
	said []string
}

// Health returns an error if the loop has stopped turning. A bad policy file
// does not count: restarting us would not mend it.
func (d *Daemon) Health() error {
	if since := d.busySince.Load(); since != nil && time.Since(*since) > stuckAfter {
		return errors.New("a sync has been running for over " + stuckAfter.String())
	}
	return nil
}

// Run returns when ctx ends. A sync that is still waiting is abandoned, which
// is safe at any instant.
func (d *Daemon) Run(ctx context.Context) {
	const grace = 2 * time.Second
	// A node keeps this process for good, so its peak matters more than the collector's time.
	debug.SetGCPercent(50)
	d.learner = learner.New(d.DataDir, d.PodResolvers, d.Log)
	d.jobs.Go(func() { d.learner.Run(ctx) })
	d.jobs.Go(func() { d.loop(ctx) })
	d.jobs.Go(func() { d.recorder.Run(ctx, d.DataDir, d.Log) })
	d.jobs.Go(func() { health.Run(ctx, d.DataDir, d.Log) })
	<-ctx.Done()
	finished, finish := context.WithCancel(context.Background())
	go func() { d.jobs.Wait(); finish() }()
	clock.Sleep(finished, grace)
}

func (d *Daemon) loop(ctx context.Context) {
	reasons := newReasons(ctx, d.DataDir, d.Log)
	reasons.paths = append(reasons.paths, d.Files...)
	d.doubts = served.Doubts{}
	var due time.Time
	for retry := firstRetry; ctx.Err() == nil; reasons.await(ctx, due) {
		d.busySince.Store(new(time.Now()))
		if reasons.found() || time.Now().After(due) {
			report, err := d.sync()
			reasons.synced(report, err)
			mended, failed := len(report.Repaired) > 0 && len(report.Faults) == 0, reasons.stuck || err != nil
			if mended || !failed {
				retry = firstRetry
			}
			wait := d.interval(report)
			if failed {
				wait, retry = min(retry, wait), min(2*retry, lastRetry)
			}
			due = time.Now().Add(wait)
			debug.FreeOSMemory()
		}
		d.busySince.Store(nil)
	}
}

func (d *Daemon) sync() (node.SyncReport, error) {
	// A new Node each time, so that old revisions do not pile up in memory.
	n := node.Open(d.DataDir, slog.New(slog.DiscardHandler))
	n.Doubts = d.doubts
	report, err := n.Sync(d.FlushFlows)
	d.recorder.Reconfigure()
	d.learner.Reconfigure(report.Settings)
	d.tell(report, err)
	if d.Synced != nil {
		d.Synced()
	}
	return report, err
}

// interval is the shortest resyncInterval, or less if a second look at a network is due before.
func (d *Daemon) interval(report node.SyncReport) (wait time.Duration) {
	for _, settings := range report.Settings {
		wait = min(settings.ResyncInterval, cmp.Or(wait, settings.ResyncInterval))
	}
	wait = cmp.Or(wait, defaultInterval)
	for network, first := range d.doubts {
		if left := served.WatcherPause - time.Since(first); left > -served.WatcherPause {
			wait = min(wait, left)
		} else {
			delete(d.doubts, network) // it is no longer asked about
		}
	}
	return wait
}

func (d *Daemon) tell(report node.SyncReport, err error) {
	if len(report.Moved) > 0 {
		d.Log.Info("moved to the current policy", "containers", len(report.Moved))
	}
	for _, repair := range report.Repaired {
		d.Log.Info("repaired", "place", repair.Place, "drift", repair.Drift)
	}
	for _, f := range report.Swept {
		d.Log.Info("swept", "network", f.Network, "containerID", f.ContainerID, "plugin", f.Plugin, "object", f.Object, "proof", f.Reason)
	}
	if len(report.Affected) > 0 {
		d.Log.Warn(flows.Summary(report.Affected))
	}
	if report.FlushedFlows > 0 {
		d.Log.Info("flushed", "flows", report.FlushedFlows)
	}
	if err != nil {
		report.Faults = append(report.Faults, err.Error())
	}
	for _, warning := range report.Warnings {
		if !slices.Contains(d.said, warning) {
			d.Log.Warn(warning)
		}
	}
	for _, fault := range report.Faults {
		if !slices.Contains(d.said, fault) {
			d.Log.Error(fault)
		}
	}
	d.said = slices.Concat(report.Warnings, report.Faults)
}
