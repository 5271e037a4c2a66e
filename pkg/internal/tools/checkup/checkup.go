// Package checkup runs doctor in the background, so that no scrape takes the node lock.
package checkup

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/tools/doctor"
)

const (
	// DefaultInterval is the time between two checkups.
	DefaultInterval = time.Minute
	// A new fault must last this long: a container in mid-start can look like one.
	confirmAfter = 5 * time.Second
	// A sync has followed a change by then.
	settleAfter = time.Second
)

// Once returns doctor's findings, with a fault for what it could not look at.
func Once(dataDir string) []doctor.Finding {
	findings, err := doctor.Examine(dataDir, slog.New(slog.DiscardHandler))
	own := doctor.Finding{Level: doctor.OK, Check: "doctor"}
	if err != nil {
		own.Level, own.Message = doctor.Fault, err.Error()
	}
	return append(findings, own)
}

// Checkup holds a node's latest findings.
type Checkup struct {
	examine  func() []doctor.Finding
	interval time.Duration
	changed  chan struct{}
	latest   atomic.Pointer[[]doctor.Finding]
}

// New returns a Checkup that has no findings until it runs.
func New(dataDir string, interval time.Duration) *Checkup {
	return &Checkup{examine: func() []doctor.Finding { return Once(dataDir) }, interval: interval, changed: make(chan struct{}, 1)}
}

// Findings never waits.
func (c *Checkup) Findings() []doctor.Finding {
	if latest := c.latest.Load(); latest != nil {
		return slices.Clone(*latest)
	}
	return nil
}

// Soon brings the next checkup forward.
func (c *Checkup) Soon() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
}

// Run returns when ctx has ended.
func (c *Checkup) Run(ctx context.Context) {
	for sleep(ctx, settleAfter) {
		findings := c.examine()
		if hasNewFault(findings, c.Findings()) {
			if !sleep(ctx, min(confirmAfter, c.interval)) {
				return
			}
			findings = c.examine()
		}
		c.latest.Store(&findings)
		select {
		case <-ctx.Done():
		case <-c.changed:
		case <-time.After(c.interval - settleAfter):
		}
	}
}

func hasNewFault(now, before []doctor.Finding) bool {
	return slices.ContainsFunc(now, func(f doctor.Finding) bool {
		return f.Level == doctor.Fault && !slices.ContainsFunc(before, func(old doctor.Finding) bool {
			return old.Level == doctor.Fault && old.Check == f.Check
		})
	})
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
