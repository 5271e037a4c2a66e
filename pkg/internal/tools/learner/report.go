package learner

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/store/learnt"
)

// report collects what doctor, the metrics and the log are told.
type report struct {
	learnt.Status
	log     *slog.Logger
	changed bool
	warned  time.Time
}

// note keeps a container's untrusted resolver, or with none that it is at its limit.
func (r *report) note(container names.Key, resolver netip.Addr, now time.Time) {
	const most = 64
	i := slices.IndexFunc(r.Troubles, func(t learnt.Trouble) bool { return t.Container == container && t.Resolver == resolver })
	if i >= 0 && now.Sub(r.Troubles[i].Time) < time.Minute {
		return
	}
	if i >= 0 || len(r.Troubles) >= most {
		r.Troubles = slices.Delete(r.Troubles, max(i, 0), max(i, 0)+1)
	}
	r.Troubles, r.changed = append(r.Troubles, learnt.Trouble{Container: container, Resolver: resolver, Time: now.UTC()}), true
}

func (r *report) fail(container names.Key, cause error, now time.Time) {
	r.changed = true
	if errors.Is(cause, errFull) {
		r.AtLimit++
		r.note(container, netip.Addr{}, now)
	} else {
		r.NotStored++
	}
	r.warn("a container's lookup of a name in hosts was made to fail, since its addresses could not be stored", cause)
}

// warn logs at most a line a minute, since containers choose how often they ask.
func (r *report) warn(text string, err error) {
	if err != nil && time.Since(r.warned) > time.Minute {
		r.warned = time.Now()
		r.log.Warn(text, "error", err)
	}
}

func (r *report) save(store learnt.Store) error {
	if !r.changed {
		return nil
	}
	r.changed = false
	return store.PutStatus(r.Status)
}
