package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/clock"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/changes"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/facts"
)

// reasons tells which of the kernel's events call for a sync. It looks only at what they concern.
type reasons struct {
	dataDir  string
	log      *slog.Logger
	listener *changes.Listener
	probe    *node.Node
	// deaf is set once events may be missing, and legacy while our rules are where they cause none.
	deaf, legacy bool
	sightings    ruleset.Sightings

	// The last sync gave these. stuck keeps a flush that it could not mend from making us spin.
	paths                                             []string
	hasSelectors, hasGateways, awaitsContainer, stuck bool
	// These describe what a sync goes by, as it was last seen.
	files, syncedFiles, stamp string
	// A gateway whose address is away keeps its role for a while, which ends with no event.
	graceEnds time.Time
}

func newReasons(ctx context.Context, dataDir string, log *slog.Logger) *reasons {
	listener, err := changes.Listen(ctx, changes.All)
	r := &reasons{
		dataDir: dataDir, log: log, listener: listener, probe: node.Open(dataDir, log),
		sightings: ruleset.Sightings{}, paths: []string{config.DefaultConfigPath}, graceEnds: time.Now().Add(addressGrace),
	}
	r.pollAfter(err)
	listener.Note(changes.Files)
	return r
}

func (r *reasons) pollAfter(err error) {
	if err != nil && !r.deaf {
		r.deaf = true
		r.log.Warn("cannot watch for changes, so polling for changes instead", "error", err)
	}
}

func (r *reasons) inGrace() bool { return r.hasGateways && time.Now().Before(r.graceEnds) }

// await returns when there is something to look at, or at due.
func (r *reasons) await(ctx context.Context, due time.Time) {
	wait := max(time.Until(due), settle)
	if r.deaf || r.legacy {
		wait = min(wait, poll)
	} else if r.inGrace() {
		wait = min(wait, time.Second)
	}
	select {
	case <-ctx.Done():
	case <-time.After(wait):
	case <-r.listener.Wake:
		clock.Sleep(ctx, settle)
	}
}

// found reports whether a sync is called for, and takes it that one follows.
func (r *reasons) found() bool {
	changed := r.listener.Take()
	if r.deaf {
		changed |= changes.Files
	}
	readdressed := r.hasGateways && changed&changes.Addresses != 0
	if readdressed {
		r.graceEnds = time.Now().Add(addressGrace)
	}
	var flushed, rerouted bool
	if changed != 0 || r.inGrace() {
		flushed = r.probe.LooksFlushed()
		r.stuck = r.stuck && flushed
	}
	_ = r.probe.Peek(func(v *node.View) error { // the next sync tells of an error
		r.legacy = slices.ContainsFunc(v.State.Stamps, func(s backend.Stamp) bool { return s.RuleSet.Backend == backend.IPTablesLegacy })
		flushed = flushed || r.legacy && v.Rules.LookFlushed(r.sightings)
		rerouted = v.State.Paths != nil && changed&changes.RoutingRules != 0
		return nil
	})
	edited := changed&changes.Files != 0 && r.filesMoved()
	return flushed && !r.stuck || rerouted || readdressed || edited
}

func (r *reasons) filesMoved() bool {
	// Files must stand still for one round, so as not to be read half written.
	if differs(&r.files, r.describeFiles()) {
		r.listener.Note(changes.Files)
	} else if r.files != r.syncedFiles {
		return true
	}
	// Many of the cluster's changes concern no running container.
	store := facts.Store{Dir: r.dataDir}.Cluster()
	if !r.hasSelectors && !store.RangesWanted() || !differs(&r.stamp, store.Stamp()) {
		return false
	}
	behind, err := node.Open(r.dataDir, slog.New(slog.DiscardHandler)).AnyBehind()
	return behind || err != nil
}

// describeFiles covers the policy files, the facts, and the stored revisions, since an ADD may bring a network with paths of its own.
func (r *reasons) describeFiles() string {
	all := append(facts.Store{Dir: r.dataDir}.Paths(), filepath.Join(r.dataDir, "policies"))
	if r.awaitsContainer {
		all = append(all, filepath.Join(r.dataDir, "attachments"))
	}
	r.pollAfter(r.listener.Watch(r.paths...))
	for _, path := range r.paths {
		all = append(all, path)
		files, _ := os.ReadDir(path)
		for _, file := range files {
			all = append(all, filepath.Join(path, file.Name()))
		}
	}
	r.pollAfter(r.listener.Watch(append(all, facts.Store{Dir: r.dataDir}.Cluster().StampPath())...))
	var text strings.Builder
	for _, path := range all {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil {
			fmt.Fprintln(&text, path, stat.Ino, stat.Size, stat.Mtim, stat.Ctim)
		}
	}
	return text.String()
}

// synced takes from a sync what to look at from now on.
func (r *reasons) synced(report node.SyncReport, err error) {
	r.syncedFiles, r.stuck, r.awaitsContainer = r.files, r.probe.LooksFlushed(), report.AwaitsContainer
	// After a failure nothing is known of the settings.
	r.hasSelectors = err != nil || slices.ContainsFunc(report.Settings, (*config.Settings).HasSelectors)
	r.hasGateways = slices.ContainsFunc(report.Settings, func(s *config.Settings) bool { return len(s.Egress.Gateways) > 0 })
	for _, settings := range report.Settings {
		r.paths = append(r.paths, settings.ConfigPaths...)
	}
	r.paths = slices.Compact(slices.Sorted(slices.Values(r.paths)))
	r.listener.Note(changes.Files)
}

// differs keeps now in last, and reports whether that is news.
func differs(last *string, now string) bool {
	was := *last
	*last = now
	return now != was
}
