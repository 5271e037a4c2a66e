// Package xtables runs the node's iptables programs, of any age and variant.
//
// go-iptables cannot serve a container's start: it has no save or restore, runs
// a process to start, and can neither bound a child's time nor tie it to our lock.
package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

const (
	// lockWait bounds the wait for another program's hold on the xtables lock.
	lockWait = 15 * time.Second
	// runLimit bounds a whole run, which may load 100,000 rules after the wait.
	runLimit   = 45 * time.Second
	queryLimit = 10 * time.Second
)

// Tool is iptables or ip6tables of one variant, with its save and restore.
type Tool struct {
	backend.Program
	// NodeLock, if set, is inherited by each child. The lock then outlives any
	// child that might still change rules, even when we are killed.
	NodeLock []*os.File

	saved *Dump
}

// RuleSet returns the rule set that the tool changes.
func (t *Tool) RuleSet() backend.RuleSet { return backend.RuleSetOf(t.Backend, t.Family) }

// RunError is a program's refusal, as opposed to its absence or a time-out.
type RunError struct {
	Path, Stderr string
	Status       int
}

func (e *RunError) Error() string {
	return fmt.Sprintf("%s exited with status %d: %q", e.Path, e.Status, e.Stderr)
}

// Unwrap makes it a backend.ErrRefused.
func (e *RunError) Unwrap() error { return backend.ErrRefused }

var errCannotRun = errors.New("cannot run iptables")

func run(limit time.Duration, inherit []*os.File, stdin []byte, path string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, args...)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	if stdin != nil {
		cmd.Stdin = bytes.NewReader(stdin)
	}
	cmd.ExtraFiles = inherit
	// The program may be a script: a time-out must end its children too.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }

	err := cmd.Run()
	exit, refused := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
		return stdout.String(), nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("%s did not finish within %s and was stopped: %w", path, limit, ctx.Err())
	case refused && strings.Contains(stderr.String(), "xtables lock"):
		return "", busy()
	case refused:
		return stdout.String(), &RunError{Path: path, Status: exit.ExitCode(), Stderr: strings.TrimSpace(stderr.String())}
	}
	return "", fmt.Errorf("%w: %s; install the whole iptables package", errCannotRun, err.Error())
}

func busy() error {
	return fmt.Errorf("%w, for over %s; find it with lslocks and try again", backend.ErrBusy, lockWait)
}

// Restore applies a script with --noflush and returns what it printed.
func (t *Tool) Restore(script []byte) (string, error) {
	t.saved = nil
	if t.RestoreLocks {
		wait := strconv.Itoa(int(lockWait.Seconds()))
		return run(runLimit, t.NodeLock, script, t.Path+"-restore", "--noflush", "-w", wait)
	}
	locks, err := takeOldLocks()
	if err != nil {
		return "", err
	}
	defer locks.release()
	return run(runLimit, append(slices.Clip(t.NodeLock), locks.file, locks.socket), script, t.Path+"-restore", "--noflush")
}

// ErrIncompatible is Save's error for a nat table with native rules in it.
var ErrIncompatible = errors.New("cannot read the nat table, which holds rules of a newer program")

// Save returns the nat, mangle and filter tables. It reads once between two restores.
func (t *Tool) Save() (*Dump, error) {
	if t.saved != nil {
		return t.saved, nil
	}
	// With no table named, the legacy variant creates none by reading.
	text, err := run(runLimit, nil, nil, t.Path+"-save")
	if err != nil {
		return nil, err
	}
	if strings.Contains(text, "# Table `nat' is incompatible") {
		return nil, fmt.Errorf(`%s-save %w; keep those in a table of their own, or set "backend": "nftables"`, t.Path, ErrIncompatible)
	}
	t.saved = ParseDump(text)
	return t.saved, nil
}

// Forget makes the next Save read the kernel again.
func (t *Tool) Forget() { t.saved = nil }

// LegacyHasNAT reports whether the legacy nat table is loaded, without loading it.
func LegacyHasNAT(f plan.Family) bool {
	file := "/proc/thread-self/net/ip_tables_names"
	if f == plan.IPv6 {
		file = "/proc/thread-self/net/ip6_tables_names"
	}
	tables, err := os.ReadFile(file)
	if errors.Is(err, os.ErrNotExist) {
		// Before Linux 3.17 there is no thread-self.
		tables, _ = os.ReadFile(strings.Replace(file, "thread-self", "self", 1))
	}
	return slices.Contains(strings.Fields(string(tables)), "nat")
}
