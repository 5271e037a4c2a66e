// Package agent keeps a Kubernetes node as its DaemonSet wants it: the plugin
// installed, and the ConfigMap's files where the plugin reads its policy.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/base/clock"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/nodestatus"
	"ip-masq/pkg/internal/tools/daemon"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/install"
)

const (
	// A few stat calls a second cost less than watches on folders that come and go.
	pollInterval  = time.Second
	adoptionRetry = time.Minute
	// On a first start ip-masq-kube brings what an adoption needs within this time.
	adoptionPatience = 15 * time.Second
)

// Options is what the DaemonSet asks for. Its folders are the pod's.
type Options struct {
	HostRoot   string
	PolicyDirs []string
	// DefaultPolicy is the text for a node that has never had a ConfigMap's.
	DefaultPolicy string
	// FlowLog is the setting for a policy that has none.
	FlowLog string
	// StatusDir, if set, is shared with ip-masq-kube.
	StatusDir string
	Uninstall bool
	Checkup   *daemon.Checkup
	Log       *slog.Logger
}

// Agent looks after one node.
type Agent struct {
	options   Options
	installer install.Installer
	policies  []*os.Root
	statusDir *os.Root
	started   time.Time
	legacy    *legacy
	review    review
	standing  standing
	// digests holds those of the ConfigMaps as they were last read.
	digests map[string]string

	// watched holds the paths whose change calls for another install, and
	// settled their state before the last one that succeeded.
	watched   []string
	settled   string
	retryAt   time.Time
	lastFault string
	attempt   attempt
	troubles  troubles
	published *nodestatus.Status
	// editedAt is when a conflist last got the entry.
	editedAt time.Time

	// These two are for other goroutines.
	notReady atomic.Pointer[error]
	findings atomic.Pointer[[]doctor.Finding]
}

// Start opens the pod's folders, and then moves the whole process into the
// node's root, where its files and its iptables are.
func Start(installer install.Installer, options Options) (a *Agent, err error) {
	a = &Agent{options: options, installer: installer, started: time.Now()}
	a.installer.Report = reporter{options.Log, &a.troubles, &a.attempt, map[string]bool{}}
	a.installer.Watched, a.installer.KeepCopy = true, true
	a.notReady.Store(new(errors.New("starting")))
	a.findings.Store(new([]doctor.Finding))
	for _, dir := range options.PolicyDirs {
		folder, err := os.OpenRoot(dir)
		if err != nil {
			return nil, err
		}
		a.policies = append(a.policies, folder)
	}
	if options.StatusDir != "" {
		if a.statusDir, err = os.OpenRoot(options.StatusDir); err != nil {
			return nil, err
		}
	}
	return a, Enter(options.HostRoot)
}

// Health says what the node is waiting for, until it has once been as it should.
func (a *Agent) Health() error { return *a.notReady.Load() }

// Findings returns doctor's latest, and the agent's own.
func (a *Agent) Findings() []doctor.Finding {
	return append(a.options.Checkup.Findings(), *a.findings.Load()...)
}

// AwaitReady returns once the node is as it should be, or with ctx's error.
func (a *Agent) AwaitReady(ctx context.Context) error {
	for !a.step() {
		if !clock.Sleep(ctx, pollInterval) {
			return ctx.Err()
		}
	}
	return nil
}

// Keep undoes other programs' changes and passes on the ConfigMap's, until ctx ends.
func (a *Agent) Keep(ctx context.Context) {
	for clock.Sleep(ctx, pollInterval) {
		a.step()
	}
}

// step reports whether the node is as it should be. A fault is logged once, however long it lasts.
func (a *Agent) step() bool {
	act := a.setUp
	if a.options.Uninstall {
		act = a.uninstallIfChanged
	}
	a.attempt = attempt{}
	a.troubles.setFailure(act())
	if a.Health() != nil {
		a.notReady.Store(new(a.awaited()))
	}
	var fault string
	if err := errors.Join(a.troubles.failure, a.publish()); err != nil {
		fault = err.Error()
	}
	if fault != "" && fault != a.lastFault {
		a.options.Log.Warn("cannot bring the node up to date; will try again", "error", fault)
	}
	a.lastFault = fault
	return a.troubles.failure == nil
}

// awaited returns what a rollout should still wait for on this node.
func (a *Agent) awaited() error {
	if a.troubles.failure == nil && !a.retryAt.IsZero() && time.Since(a.started) < adoptionPatience {
		return install.ErrNotAdopted
	}
	return a.troubles.failure
}

// meetNode does what has to come before the first change to the node.
func (a *Agent) meetNode() (err error) {
	if a.options.StatusDir != "" {
		// No pod is then adopted before ip-masq-kube has brought what it needs.
		if err := a.cluster().ExpectKube(); err != nil {
			return err
		}
	}
	a.legacy, err = findLegacy(config.DefaultConfigPath, a.dataDir())
	return err
}

func (a *Agent) dataDir() string { return cmp.Or(a.installer.DataDir, config.DefaultDataDir) }

func (a *Agent) cluster() facts.Cluster { return facts.Store{Dir: a.dataDir()}.Cluster() }

func (a *Agent) setUp() error {
	if a.legacy == nil {
		if err := a.meetNode(); err != nil {
			return err
		}
	}
	err := a.copyPolicy()
	// The first install must not adopt containers under half a policy.
	if err != nil && a.settled == "" {
		return err
	}
	return errors.Join(err, a.installIfChanged())
}

func (a *Agent) publish() error {
	a.troubles.forgetOld()
	a.findings.Store(new(a.troubles.findings()))
	if a.statusDir == nil {
		return nil
	}
	status := nodestatus.Status{
		// The runtime needs a moment to read an edited conflist.
		InForce:  !a.options.Uninstall && a.troubles.failure == nil && time.Since(a.editedAt) >= pollInterval,
		Troubles: a.troubles.list(a.options.Checkup.Findings()),
	}
	unread := a.standing.refresh(a.dataDir(), a.review.state)
	status.ConfigMaps, status.Row = a.digests, a.standing.row(a.troubles.failure, status.Troubles)
	if reflect.DeepEqual(a.published, &status) {
		return unread
	}
	if err := nodestatus.Write(a.statusDir, status); err != nil {
		return err
	}
	a.published = &status
	return unread
}

func (a *Agent) copyPolicy() error {
	const dir = config.DefaultConfigPath
	copies, err := readCopies(dir)
	if err != nil {
		return err
	}
	p, err := mergePolicy(a.policies, copies)
	a.digests = p.digests
	if err != nil {
		return err
	}
	a.review.refresh(dir)
	if text := a.defaultPolicy(); len(p.files) == 0 && text != "" {
		p.files = []config.File{{Name: defaultName, Data: []byte(text + "\n")}}
	}
	changed, err := mirror(append(p.files, flowLogFiles(a.options.FlowLog)...), dir)
	if changed {
		a.options.Log.Info("policy copied to the node", "files", len(p.files))
		a.options.Checkup.Soon()
		a.review.refresh(dir)
	}
	a.installer.PlainEntry = a.legacy.PlainEntry && !a.review.auto
	a.advise(p.ignored)
	return err
}

func (a *Agent) defaultPolicy() string {
	if a.options.DefaultPolicy != "" || a.review.namesMasquerade {
		return a.options.DefaultPolicy
	}
	return a.legacy.DefaultPolicy
}

// advise replaces the advice on the policy, and logs what is new in it.
func (a *Agent) advise(ignored []string) {
	var all []advice
	for _, text := range ignored {
		all = append(all, advice{nodestatus.ConfigMapIgnored, text})
	}
	for _, text := range a.review.ineffective {
		all = append(all, advice{nodestatus.IneffectivePolicy, text})
	}
	all = append(all, a.review.onSelections(a.cluster())...)
	if a.legacy.PlainEntry && !a.review.namesMasquerade {
		all = append(all, advice{nodestatus.MasqueradeUnset, askForMasquerade})
	}
	for _, one := range all {
		if !slices.Contains(a.troubles.advice, one) {
			a.options.Log.Warn(one.text)
		}
	}
	a.troubles.advice = all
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
		a.options.Log.Warn("some running pods do not have the policy yet; will try again", "error", err)
		a.retryAt = time.Now().Add(adoptionRetry)
	case err != nil:
		return err
	default:
		a.retryAt = time.Time{}
	}
	if a.attempt.changed {
		a.options.Checkup.Soon()
	}
	if len(a.attempt.edits) > 0 {
		a.editedAt, a.troubles.edits = time.Now(), append(a.troubles.edits, a.attempt.edits...)
	}
	// A container that starts while the entry is missing shows in libcni's cache.
	a.watched = []string{a.installer.Layout.Results}
	if !a.retryAt.IsZero() {
		// It may be labels or ranges that the adoption lacks.
		a.watched = append(a.watched, a.cluster().StampPath())
	}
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
