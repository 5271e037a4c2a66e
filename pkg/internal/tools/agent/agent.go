// Package agent keeps a Kubernetes node as its DaemonSet wants it: the plugin
// installed, and the ConfigMap's files where the plugin reads its policy.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/tools/install"
)

const (
	// A few stat calls a second cost less than watches on folders that come and go.
	pollInterval  = time.Second
	adoptionRetry = time.Minute
)

// Agent looks after one node.
type Agent struct {
	installer install.Installer
	policies  []*os.Root
	log       *slog.Logger

	// watched holds the paths whose change calls for another install, and
	// settled their state before the last one that succeeded.
	watched   []string
	settled   string
	retryAt   time.Time
	lastFault string
	// leftOut holds the ConfigMap's keys that have been warned of.
	leftOut []string
}

// Start opens the pod's policy folders, and then moves the whole process into
// hostRoot, where the node's files and its iptables are.
func Start(installer install.Installer, policyDirs []string, hostRoot string, log *slog.Logger) (*Agent, error) {
	installer.Report, installer.Watched = logReporter{log, map[string]bool{}}, true
	a := &Agent{installer: installer, log: log}
	for _, dir := range policyDirs {
		folder, err := os.OpenRoot(dir)
		if err != nil {
			return nil, err
		}
		a.policies = append(a.policies, folder)
	}
	return a, enter(hostRoot)
}

// AwaitInstalled returns once the node is set up, or with ctx's error.
func (a *Agent) AwaitInstalled(ctx context.Context) error {
	for !a.step() {
		if err := pause(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Keep undoes other programs' changes and passes on the ConfigMap's, until ctx ends.
func (a *Agent) Keep(ctx context.Context) {
	for pause(ctx) == nil {
		a.step()
	}
}

func pause(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(pollInterval):
		return nil
	}
}

// step reports whether the node is set up. A fault is logged once, however long it lasts.
func (a *Agent) step() bool {
	policyErr := a.copyPolicy()
	var installErr error
	// The first install must not adopt containers under half a policy.
	if policyErr == nil || a.settled != "" {
		installErr = a.installIfChanged()
	}
	var fault string
	if err := errors.Join(policyErr, installErr); err != nil {
		fault = err.Error()
	}
	if fault != "" && fault != a.lastFault {
		a.log.Warn("will try again", "error", fault)
	}
	a.lastFault = fault
	return fault == ""
}

func (a *Agent) copyPolicy() error {
	p, err := firstPolicy(a.policies)
	if err != nil {
		return fmt.Errorf("reading the policy in %s: %w", p.from, err)
	}
	for _, key := range p.leftOut {
		if !slices.Contains(a.leftOut, key) {
			a.log.Warn(config.LeftOut(key), "from", p.from)
		}
	}
	a.leftOut = p.leftOut
	changed, err := mirror(p.files, config.DefaultConfigPath)
	if changed {
		a.log.Info("policy copied to the node", "from", p.from, "files", len(p.files))
	}
	return err
}

func (a *Agent) installIfChanged() error {
	// Taken first, so that a change during the install is not missed.
	state := stateOf(a.watched)
	if state == a.settled && (a.retryAt.IsZero() || time.Now().Before(a.retryAt)) {
		return nil
	}
	paths, err := a.installer.Install()
	switch {
	case errors.Is(err, install.ErrNotAdopted):
		// The plugin is in place, so one pod must not hold up the node.
		a.log.Warn("will try again", "error", err)
		a.retryAt = time.Now().Add(adoptionRetry)
	case err != nil:
		return err
	default:
		a.retryAt = time.Time{}
	}
	// A container that starts while the entry is missing shows in libcni's cache.
	a.watched = []string{a.installer.Layout.Results}
	for _, path := range paths {
		a.watched = append(a.watched, path, filepath.Dir(path))
	}
	a.settled = state
	return nil
}

// stateOf returns a text, never empty, that changes when one of the paths does.
func stateOf(paths []string) string {
	var state strings.Builder
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			fmt.Fprintln(&state, path, info.ModTime().UnixNano(), info.Size(), info.Mode())
		}
	}
	return state.String() + "\n"
}

// logReporter gives each warning once, since an install follows every container's start.
type logReporter struct {
	log    *slog.Logger
	warned map[string]bool
}

func (r logReporter) Change(text, _ string) { r.log.Info(text) }
func (r logReporter) Note(text string)      { r.log.Info(text) }

func (r logReporter) Affected(groups []outdated.Group) { r.Warn(outdated.Summary(groups)) }

func (r logReporter) Warn(text string) {
	const remembered = 1000
	if len(r.warned) > remembered {
		clear(r.warned)
	}
	if !r.warned[text] {
		r.log.Warn(text)
	}
	r.warned[text] = true
}
