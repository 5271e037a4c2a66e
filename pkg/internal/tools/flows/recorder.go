package flows

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/revisions"
)

// logSettings says where each network's connections go.
type logSettings struct {
	// pathOf has "" for a network with no log.
	pathOf map[string]string
	// limitOf has each log's size in bytes.
	limitOf map[string]int64
}

// readLogSettings goes by each network's last good policy. Before there is a
// network it goes by the usual policy files, to be ready for the first container.
func readLogSettings(dataDir string) (logSettings, error) {
	s := logSettings{pathOf: map[string]string{}, limitOf: map[string]int64{}}
	take := func(network string, r *revisions.Revision) {
		path, limit := r.Settings.FlowLog, int64(r.Settings.FlowLogMiB)<<20
		if s.pathOf[network] = path; path != "" {
			s.limitOf[path] = min(limit, cmp.Or(s.limitOf[path], limit))
		}
	}
	store := revisions.Open(dataDir)
	networks, err := store.Networks()
	for _, network := range networks {
		good, goodErr := store.LastGood(network)
		if goodErr == nil {
			take(network, good)
		}
		err = cmp.Or(err, goodErr)
	}
	if len(networks) == 0 {
		if usual, usualErr := store.Current("", []byte("{}"), false); usualErr == nil {
			take("", usual)
		}
	}
	return s, err
}

// Recorder keeps the flow logs of one node. It takes no lock that a repair needs.
type Recorder struct {
	stale atomic.Bool

	dataDir  string
	log      *slog.Logger
	settings logSettings
	writers  map[string]*writer
	// follower is nil while no network has a log, or the kernel cannot be heard.
	follower *follower
	fault    string
}

// Reconfigure has the settings read again soon. It never waits.
func (r *Recorder) Reconfigure() { r.stale.Store(true) }

// Run returns when ctx has ended and the last lines are written.
func (r *Recorder) Run(ctx context.Context, dataDir string, log *slog.Logger) {
	const idle, recheck = 100 * time.Millisecond, 5 * time.Second
	r.dataDir, r.log, r.writers = dataDir, log, map[string]*writer{}
	r.Reconfigure()
	for checked := time.Now(); ctx.Err() == nil; {
		if r.stale.Swap(false) {
			r.configure()
		} else if time.Since(checked) > recheck {
			r.connect()
			checked = time.Now()
		}
		if r.follower == nil {
			time.Sleep(idle)
		} else if err := r.follower.next(r.record); err != nil {
			r.disconnect(err)
		}
	}
	r.finish()
}

// finish reads what the kernel has queued, unless that does not end.
func (r *Recorder) finish() {
	for stopped := time.Now(); r.follower != nil && r.follower.events.Drained.Before(stopped) && time.Since(stopped) < promptly; {
		if err := r.follower.next(r.record); err != nil {
			r.disconnect(err)
		}
	}
	writers := r.writers
	r.disconnect(nil)
	for _, w := range writers {
		<-w.done
	}
}

func (r *Recorder) configure() {
	settings, err := readLogSettings(r.dataDir)
	if err != nil {
		// sync reports it. A network whose policy cannot be read keeps its log.
		for network, path := range r.settings.pathOf {
			if _, read := settings.pathOf[network]; !read && path != "" {
				settings.pathOf[network] = path
				settings.limitOf[path] = cmp.Or(settings.limitOf[path], r.settings.limitOf[path])
			}
		}
	}
	r.settings = settings
	r.connect()
}

// connect makes the subscription and the writers fit the settings.
func (r *Recorder) connect() {
	if len(r.settings.limitOf) == 0 {
		r.disconnect(nil)
		return
	}
	if err := r.listen(); err != nil {
		r.disconnect(err)
		return
	}
	r.fault = ""
	for path, w := range r.writers {
		if r.settings.limitOf[path] == 0 {
			w.stop()
			delete(r.writers, path)
		}
	}
	for path, limit := range r.settings.limitOf {
		if r.writers[path] == nil {
			r.writers[path] = startWriter(path, limit, r.log)
		}
		r.writers[path].limit.Store(limit)
	}
}

func (r *Recorder) listen() error {
	if r.follower != nil {
		return conntrack.CheckEvents()
	}
	n, err := inventory.Read(r.dataDir, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	f, err := newFollower(n)
	if err == nil {
		f.onlyTranslated, r.follower = true, f
	}
	return err
}

// disconnect closes the logs too. Whoever opens one next writes the gap.
func (r *Recorder) disconnect(cause error) {
	if r.follower != nil {
		r.follower.events.Close()
	}
	for _, w := range r.writers {
		w.stop()
	}
	r.follower, r.writers = nil, map[string]*writer{}
	if cause != nil && cause.Error() != r.fault {
		r.fault = cause.Error()
		r.log.Error("the flow log is not being written", "error", cause)
	}
}

func (r *Recorder) record(e Event) {
	if e.Flow == nil {
		for _, w := range r.writers {
			w.lose(e)
		}
		return
	}
	path, known := r.settings.pathOf[e.Network]
	if !known {
		// A new network's first connection may come before the sync that it causes.
		r.configure()
		path = r.settings.pathOf[e.Network]
		r.settings.pathOf[e.Network] = path
	}
	if w := r.writers[path]; w != nil {
		w.offer(e)
	}
}
