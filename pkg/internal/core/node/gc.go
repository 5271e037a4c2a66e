package node

import (
	"errors"

	"ip-masq/pkg/internal/core/leases"
	"ip-masq/pkg/internal/core/sweep"
)

// GC is the CNI's verb: it sweeps request.Network, by the runtime's list if there is one.
func (n *Node) GC(request sweep.Request, entry []byte, isWrapped bool) error {
	return n.changing("GC "+request.Network, func(h *hold) error {
		if rev, err := h.Revisions.Current(request.Network, entry, isWrapped); err == nil {
			request.OnlyOurs = !rev.Settings.Sweep
			h.logTo(rev.Log())
		} else {
			// With settings that cannot be read, only our own rules are sure to be wanted gone.
			request.OnlyOurs = true
			h.Logs.Own.Warn("cannot read the settings, so GC is leaving other plugins' rules alone", "error", err)
		}
		done := h.converge(scope{sweep: &request})
		done.logTroubles(h.Logs.Own)
		for _, warning := range done.swept.Warnings {
			h.Logs.Own.Warn(warning.Error(), "network", request.Network)
		}
		return done.sweepErr
	})
}

// Sweep is the gc command: it sweeps every network that has left a trace.
func (n *Node) Sweep(request sweep.Request, withLeases, dryRun bool) (report sweep.Report, err error) {
	request.Everywhere = true
	err = n.changingUnless(dryRun, "gc", func(h *hold) error {
		done := h.converge(scope{sweep: &request})
		done.logTroubles(h.Logs.Own)
		report = done.swept
		if !withLeases {
			return done.sweepErr
		}
		released, err := leases.Release(h.Inventory, report, dryRun)
		if !dryRun {
			h.noteSwept(released.Findings)
		}
		report.Findings = append(report.Findings, released.Findings...)
		return errors.Join(done.sweepErr, err)
	})
	return report, err
}
