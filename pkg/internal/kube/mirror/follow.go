package mirror

import (
	"context"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// A reflector left to itself pauses for up to a minute after the API server's
// return, and new pods would wait for as long.
const (
	shortestPause = 500 * time.Millisecond
	longestPause  = 8 * time.Second
	// A resource that is not defined may stay so for good.
	undefinedPause = 30 * time.Second
)

// Follow lists and watches until ctx ends.
func (m *Mirror[T]) Follow(ctx context.Context, log *slog.Logger) {
	var lastFault string
	complain := func(err error) {
		if err != nil && ctx.Err() == nil && err.Error() != lastFault {
			lastFault = err.Error()
			log.Warn("cannot follow "+m.Name+"; what is stored stays in force", "error", err)
		}
	}
	source := &cache.ListWatch{
		ListWithContextFunc: m.Source.ListWithContext,
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			// A refused connection costs the server nothing, so it needs no growing pause.
			for {
				w, err := m.Source.WatchWithContext(ctx, options)
				if complain(err); !utilnet.IsConnectionRefused(err) || !pause(ctx, shortestPause) {
					return w, err
				}
			}
		},
	}
	reflector := cache.NewReflectorWithOptions(source, m.Example, m, cache.ReflectorOptions{Name: m.Name})
	for delay := shortestPause; ctx.Err() == nil; delay = min(2*delay, longestPause) {
		began := time.Now()
		err := reflector.ListAndWatchWithContext(ctx)
		if time.Since(began) > time.Minute {
			delay, lastFault = shortestPause, ""
		} else if utilnet.IsConnectionRefused(err) {
			delay = shortestPause
		}
		if apierrors.IsNotFound(err) {
			delay = undefinedPause
		}
		complain(err)
		pause(ctx, delay)
	}
}

// pause is jittered, since every node of the cluster does the same. It reports whether ctx is still on.
func pause(ctx context.Context, least time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(wait.Jitter(least, 1)):
		return true
	}
}
