package docker

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/clock"
	"ip-masq/pkg/internal/linux/changes"
	"ip-masq/pkg/internal/rules/hold"
)

const (
	// How often to look for a dockerd, and how soon a failed round is repeated.
	retryAfter = time.Second
	// A dockerd that has ended its stream is on its way out, unless it is still there after this long.
	shutdownTime = 30 * time.Second
	// Changes to nftables come in bursts, of which Docker's own are most.
	settle = 100 * time.Millisecond
)

// Follower is the watcher's part in Docker. It has a loop of its own, so that no container waits for a sync to settle.
type Follower struct {
	log  *slog.Logger
	wake chan struct{}

	mutex sync.Mutex
	// api is set while dockerd sends us its events.
	api *api
	// asked holds the depths that the next round must reach.
	asked map[depth]bool
	// said holds the last round's complaints, which are not repeated.
	said []string
}

// NewFollower returns one that has not started.
func NewFollower(log *slog.Logger) *Follower {
	return &Follower{log: log, wake: make(chan struct{}, 1), asked: map[depth]bool{}}
}

// Synced says that the policy may have changed, or that install or uninstall has run. It never waits.
func (f *Follower) Synced() { f.ask(retries) }

func (f *Follower) ask(d depth) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.asked[d] = true
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// Run calls ready once the hold is in the kernel, or need not be, and returns when ctx ends.
func (f *Follower) Run(ctx context.Context, ready func()) {
	kernel := new(hold.Kernel)
	defer kernel.Close()
	for ready = sync.OnceFunc(ready); ctx.Err() == nil; {
		if socket, _ := installedSocket(); socket != "" { // a round tells of an error
			f.follow(ctx, kernel, socket, ready)
		}
		f.round(ctx, kernel)
		ready()
		select {
		case <-ctx.Done():
		case <-f.wake:
		}
	}
}

// follow returns after an uninstall, or an install for another socket.
func (f *Follower) follow(ctx context.Context, kernel *hold.Kernel, socket string, ready func()) {
	var streaming sync.WaitGroup
	defer streaming.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	// A build's steps send no event, and a container's veth comes before its own does.
	veths, linkErr := changes.Listen(ctx, changes.Links)
	rules, rulesErr := changes.Listen(ctx, changes.NFTables)
	presence, presenceErr := announce()
	defer func() { _ = presence.Close() }()
	for _, err := range []error{linkErr, rulesErr, presenceErr} {
		if err != nil {
			f.log.Error("following Docker", "error", err)
		}
	}
	streaming.Go(func() { f.stream(ctx, newAPI(socket)) })
	for now := socket; now == socket && ctx.Err() == nil && isAnnounced(presence); now, _ = installedSocket() {
		var again <-chan time.Time
		if !f.round(ctx, kernel) {
			again = time.After(retryAfter)
		}
		ready()
		f.await(ctx, veths, rules, again)
	}
	f.ask(retries)
}

func (f *Follower) await(ctx context.Context, veths, rules *changes.Listener, again <-chan time.Time) {
	for rulesChanged := rules.Wake; ; {
		select {
		case <-rulesChanged:
			rulesChanged, again = nil, time.After(settle)
			continue
		case <-ctx.Done():
		case <-f.wake:
		case <-veths.Wake:
		case <-again:
		}
		return
	}
}

// round reports whether it did all that it could.
func (f *Follower) round(ctx context.Context, kernel *hold.Kernel) bool {
	f.mutex.Lock()
	r := round{api: f.api, kernel: kernel, log: f.log}
	asked := f.asked
	f.asked = map[depth]bool{}
	f.mutex.Unlock()
	for d := range asked {
		r.depth = max(r.depth, d)
	}
	faults, err := r.runLocked(ctx)
	if err != nil && ctx.Err() == nil {
		faults = append(faults, err.Error())
		f.mutex.Lock()
		f.asked[r.depth] = true
		f.mutex.Unlock()
	}
	for _, fault := range faults {
		if !slices.Contains(f.said, fault) {
			f.log.Error(fault)
		}
	}
	f.said = faults
	return err == nil
}

// stream listens to each dockerd in turn.
func (f *Follower) stream(ctx context.Context, a *api) {
	use := func(a *api) {
		f.mutex.Lock()
		defer f.mutex.Unlock()
		f.api = a
	}
	var leaving []string
	var ended time.Time
	var lastFault string
	for ; ctx.Err() == nil; clock.Sleep(ctx, retryAfter) {
		pids := daemons()
		isNew := func(pid string) bool { return !slices.Contains(leaving, pid) || time.Since(ended) > shutdownTime }
		if !slices.ContainsFunc(pids, isNew) {
			continue
		}
		opened := false
		err := a.follow(ctx, func() {
			opened = true
			f.log.Info("following Docker", "socket", a.socket)
			use(a)
			f.ask(everyone)
		}, func(event string) {
			f.ask(depthAfter(event))
		})
		use(nil)
		if opened {
			leaving, ended, lastFault = daemons(), time.Now(), ""
			leaving = slices.DeleteFunc(leaving, func(pid string) bool { return !slices.Contains(pids, pid) })
		}
		if ctx.Err() == nil && err.Error() != lastFault {
			lastFault = err.Error()
			f.log.Warn("Docker sends no events, so new containers are held until it does", "error", err)
		}
	}
}

func depthAfter(event string) depth {
	switch event {
	case "container rename":
		return everyone
	case "network create", "network destroy":
		return networks
	}
	return newcomers
}

// announce lets install and doctor see that a watcher runs, until the file is closed.
func announce() (*os.File, error) {
	file, err := os.OpenFile(watcherPath, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return file, unix.Flock(int(file.Fd()), unix.LOCK_SH)
}

// isAnnounced is false once an uninstall has removed the file, though an install has followed.
func isAnnounced(file *os.File) bool {
	var stat unix.Stat_t
	return file == nil || unix.Fstat(int(file.Fd()), &stat) != nil || stat.Nlink > 0
}

func hasWatcher() bool {
	file, err := os.Open(watcherPath)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == unix.EWOULDBLOCK
}
