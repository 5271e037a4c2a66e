package daemon

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/base/clock"
	"ip-masq/pkg/internal/tools/doctor"
)

const (
	// CheckupInterval is the usual time between two runs of doctor.
	CheckupInterval = time.Minute
	// A new fault must last this long: a container in mid-start can look like one.
	confirmAfter = 5 * time.Second
	// One that says when it began must be this old, as a pod's start may take so long.
	startTime = 2 * time.Minute
	// A sync has followed a change by then.
	settleAfter = time.Second
	ownCheck    = "doctor"
)

// Examine returns doctor's findings, with a fault for what it could not look at.
func Examine(dataDir string) []doctor.Finding {
	findings, err := doctor.Examine(dataDir, slog.New(slog.DiscardHandler))
	own := doctor.Finding{Level: doctor.OK, Check: ownCheck}
	if err != nil {
		own.Level, own.Message = doctor.Fault, err.Error()
	}
	return append(findings, own)
}

// Checkup runs doctor in the background, so that no scrape takes the node lock.
type Checkup struct {
	examine  func() []doctor.Finding
	interval time.Duration
	changed  chan struct{}
	latest   atomic.Pointer[[]doctor.Finding]
}

// NewCheckup returns a Checkup that has no findings until it runs.
func NewCheckup(examine func() []doctor.Finding, interval time.Duration) *Checkup {
	return &Checkup{examine: examine, interval: interval, changed: make(chan struct{}, 1)}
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
	for clock.Sleep(ctx, settleAfter) {
		before := c.Findings()
		findings := c.look(before)
		if slices.ContainsFunc(findings, faultNotIn(before)) && clock.Sleep(ctx, min(confirmAfter, c.interval)) {
			unconfirmed := faultNotIn(slices.Concat(before, findings))
			findings = c.look(before)
			for i := slices.IndexFunc(findings, unconfirmed); i >= 0; i = slices.IndexFunc(findings, unconfirmed) {
				findings = withCheckOf(before, findings[i].Check, findings)
				c.Soon()
			}
		}
		c.latest.Store(&findings)
		select {
		case <-ctx.Done():
		case <-c.changed:
		case <-time.After(c.interval - settleAfter):
		}
	}
}

// look keeps the earlier findings if doctor could check nothing, or a lasting fault would seem to come again.
func (c *Checkup) look(before []doctor.Finding) []doctor.Finding {
	findings := slices.DeleteFunc(c.examine(), func(f doctor.Finding) bool { return time.Since(f.Since) < startTime })
	if len(findings) == 1 && findings[0].Check == ownCheck {
		return withCheckOf(findings, ownCheck, before)
	}
	return findings
}

// faultNotIn picks the faults of those checks that have none among known.
func faultNotIn(known []doctor.Finding) func(doctor.Finding) bool {
	return func(f doctor.Finding) bool {
		return f.Level == doctor.Fault && !slices.ContainsFunc(known, func(old doctor.Finding) bool {
			return old.Level == doctor.Fault && old.Check == f.Check
		})
	}
}

// withCheckOf returns findings, with those of one check taken from other.
func withCheckOf(other []doctor.Finding, check string, findings []doctor.Finding) []doctor.Finding {
	return slices.Concat(
		slices.DeleteFunc(slices.Clone(findings), func(f doctor.Finding) bool { return f.Check == check }),
		slices.DeleteFunc(slices.Clone(other), func(f doctor.Finding) bool { return f.Check != check }))
}
