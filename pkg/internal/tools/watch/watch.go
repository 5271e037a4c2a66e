// Package watch repeats a sync whenever there is a reason to, and keeps the
// flow log beside it.
//
// It polls. A few stat calls ten times a second cost next to nothing, and
// unlike inotify they follow link swaps and folders that do not exist yet.
package watch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/store/cluster"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/tools/flows"
	"ip-masq/pkg/internal/tools/health"
)

const (
	poll            = 100 * time.Millisecond
	defaultInterval = time.Minute
	// A retry waits twice as long as the last, unless that one mended something.
	firstRetry, lastRetry = 200 * time.Millisecond, 5 * time.Second
	// Longer than a sync that waits out every lock.
	stuckAfter = 5 * time.Minute
)

// Watcher keeps one node in sync.
type Watcher struct {
	DataDir    string
	FlushFlows bool
	Log        *slog.Logger

	recorder flows.Recorder
	beat     atomic.Int64
	paths    []string
	interval time.Duration
	// stamp is that of the cluster's store when it was last looked at.
	stamp string
	// hasSelectors is set if a network's policy went by labels at the last sync.
	hasSelectors bool
	// hasGateways is set if one had gateways, in which the node's part goes by its addresses.
	hasGateways bool
	// awaitsContainer is set if one could not be asked whether it is served.
	awaitsContainer bool
	doubts          served.Doubts
	// said holds the last sync's complaints, which are not repeated.
	said []string
}

// Health returns an error if the loop has stopped turning. A bad policy file
// does not count: restarting us would not mend it.
func (w *Watcher) Health() error {
	if beat := w.beat.Load(); beat != 0 && time.Since(time.Unix(beat, 0)) > stuckAfter {
		return errors.New("a sync has been running for over " + stuckAfter.String())
	}
	return nil
}

// Run returns when ctx ends. A sync that is still waiting is abandoned, which
// is safe at any instant.
func (w *Watcher) Run(ctx context.Context) {
	const grace = 2 * time.Second
	done := make(chan struct{})
	go func() {
		defer close(done)
		var jobs sync.WaitGroup
		jobs.Go(func() { w.loop(ctx) })
		jobs.Go(func() { w.recorder.Run(ctx, w.DataDir, w.Log) })
		jobs.Go(func() { health.Run(ctx, w.DataDir, w.Log) })
		jobs.Wait()
	}()
	<-ctx.Done()
	select {
	case <-done:
	case <-time.After(grace):
	}
}

func (w *Watcher) loop(ctx context.Context) {
	w.paths, w.doubts = []string{config.DefaultConfigPath}, served.Doubts{}
	probe := node.Open(w.DataDir, w.Log)
	var synced, previous string
	var due time.Time
	// stuck keeps a flush that we cannot mend from making us spin.
	stuck, retry := false, firstRetry
	for tick := time.Tick(poll); ctx.Err() == nil; <-tick {
		w.beat.Store(time.Now().Unix())
		// Files must stand still for one poll, so as not to be read half written.
		files := w.signature()
		edited := files != synced && files == previous
		previous = files
		flushed := probe.LooksFlushed()
		if stuck = stuck && flushed; edited || time.Now().After(due) || flushed && !stuck || w.clusterMoved() {
			mended, err := w.sync()
			if stuck = probe.LooksFlushed(); mended || !stuck && err == nil {
				retry = firstRetry
			}
			if synced, due = files, time.Now().Add(w.interval); stuck || err != nil {
				due, retry = time.Now().Add(min(retry, w.interval)), min(2*retry, lastRetry)
			}
			debug.FreeOSMemory()
		}
	}
}

// clusterMoved spares a sync for the many changes that concern no running container.
func (w *Watcher) clusterMoved() bool {
	store := cluster.Open(w.DataDir)
	stamp := store.Stamp()
	if stamp == w.stamp || !w.hasSelectors && !store.RangesWanted() {
		return false
	}
	w.stamp = stamp
	behind, err := node.Open(w.DataDir, slog.New(slog.DiscardHandler)).AnyBehind()
	return behind || err != nil
}

func (w *Watcher) sync() (mended bool, err error) {
	w.stamp = cluster.Open(w.DataDir).Stamp()
	// A new Node each time, so that old revisions do not pile up in memory.
	n := node.Open(w.DataDir, slog.New(slog.DiscardHandler))
	n.Doubts = w.doubts
	report, err := n.Sync(w.FlushFlows)
	w.awaitsContainer = report.AwaitsContainer
	w.recorder.Reconfigure()
	w.tell(report, err)

	// After a failure nothing is known of the settings.
	w.hasSelectors = err != nil || slices.ContainsFunc(report.Settings, (*config.Settings).HasSelectors)
	w.hasGateways = slices.ContainsFunc(report.Settings, func(s *config.Settings) bool { return len(s.Egress.Gateways) > 0 })
	var intervals []time.Duration
	for _, settings := range report.Settings {
		intervals = append(intervals, settings.ResyncInterval)
		for _, path := range settings.ConfigPaths {
			if !slices.Contains(w.paths, path) {
				w.paths = append(w.paths, path)
			}
		}
	}
	if w.interval = defaultInterval; len(intervals) > 0 {
		w.interval = slices.Min(intervals)
	}
	for network, first := range w.doubts {
		if left := served.WatcherPause - time.Since(first); left > -served.WatcherPause {
			w.interval = min(w.interval, max(left, poll))
		} else {
			delete(w.doubts, network) // it is no longer asked about
		}
	}
	return len(report.Repaired) > 0 && len(report.Faults) == 0, err
}

func (w *Watcher) tell(report node.SyncReport, err error) {
	if len(report.Moved) > 0 {
		w.Log.Info("moved to the current policy", "containers", len(report.Moved))
	}
	for _, repair := range report.Repaired {
		w.Log.Info("repaired", "place", repair.Place, "drift", repair.Drift)
	}
	for _, f := range report.Swept {
		w.Log.Info("swept", "network", f.Network, "containerID", f.ContainerID, "plugin", f.Plugin, "object", f.Object, "proof", f.Reason)
	}
	if len(report.Affected) > 0 {
		w.Log.Warn(outdated.Summary(report.Affected))
	}
	if report.FlushedFlows > 0 {
		w.Log.Info("flushed", "flows", report.FlushedFlows)
	}
	if err != nil {
		report.Faults = append(report.Faults, err.Error())
	}
	for _, warning := range report.Warnings {
		if !slices.Contains(w.said, warning) {
			w.Log.Warn(warning)
		}
	}
	for _, fault := range report.Faults {
		if !slices.Contains(w.said, fault) {
			w.Log.Error(fault)
		}
	}
	w.said = slices.Concat(report.Warnings, report.Faults)
}

// signature changes when a policy file does, or when an ADD stores a revision,
// which may bring a new network with paths of its own, or when a gateway's address comes or goes.
func (w *Watcher) signature() string {
	var text strings.Builder
	describe := func(path string) (isDir bool) {
		info, err := os.Stat(path)
		if err != nil {
			return false
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			fmt.Fprintln(&text, path, stat.Ino, stat.Size, stat.Mtim, stat.Ctim)
		}
		return info.IsDir()
	}
	describe(filepath.Join(w.DataDir, "policies"))
	// A gateway goes by the cluster's ranges too, and may have no container.
	describe(cluster.Open(w.DataDir).RangesPath())
	describe(facts.Store{Dir: w.DataDir}.Path())
	if w.awaitsContainer {
		describe(filepath.Join(w.DataDir, "attachments"))
	}
	if w.hasGateways {
		fmt.Fprintln(&text, new(routing.Host).Addresses())
	}
	for _, path := range w.paths {
		if describe(path) {
			files, _ := os.ReadDir(path)
			for _, file := range files {
				describe(filepath.Join(path, file.Name()))
			}
		}
	}
	return text.String()
}
