package kube

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// quiet passes on each of client-go's messages once a minute at most. Its
// leader election logs every failed attempt, several times a second for as long as an outage lasts.
type quiet struct {
	slog.Handler

	mu    sync.Mutex
	said  map[string]bool
	since time.Time
}

func (q *quiet) Handle(ctx context.Context, r slog.Record) error {
	q.mu.Lock()
	if time.Since(q.since) > time.Minute {
		q.said, q.since = map[string]bool{}, time.Now()
	}
	isRepeated := q.said[r.Message]
	q.said[r.Message] = true
	q.mu.Unlock()
	if isRepeated {
		return nil
	}
	return q.Handler.Handle(ctx, r)
}
