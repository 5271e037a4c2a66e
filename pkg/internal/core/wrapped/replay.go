package wrapped

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// ReplayIfReloaded spares an ADD the reading of every call and rule.
func ReplayIfReloaded(s *session.Session) (err error) {
	if !s.Kernel.Others().Unmoved(s.State.Landmarks) {
		_, err = Replay(s, "")
	}
	return err
}

// Replay brings back portmap's and firewall's rules after a firewall reload. It
// makes each call of a live container again whose rules are gone, and returns
// those that it made. checked names the attachment of a CHECK, or none.
// In a read-only session it only returns those that it would make.
func Replay(s *session.Session, checked names.Key) (replayed []records.Call, err error) {
	// Cleared first, since the next reload may come while we work.
	wasDue, earlier := s.State.ReplayDue, s.State.Landmarks
	s.State.ReplayDue, s.State.Landmarks = false, nil
	calls := slices.DeleteFunc(s.Host.Records.Calls(s.State.BootID), func(c records.Call) bool {
		r, _ := s.Host.Records.Load(c.Key())
		// It may be of an earlier container under the same names.
		return r == nil || !s.Liveness.IsLive(r) || !slices.Equal(r.Owned(), c.Addresses) || s.Host.Stack.Gone(c.HostLink)
	})
	if len(calls) == 0 {
		return nil, nil
	}
	// What the session has read may be from before a reload that the landmarks come after.
	landmarks := s.Kernel.Others().Landmarks()
	if wasDue || !s.Kernel.Others().Unmoved(earlier) && len(landmarks) > 0 {
		s.Kernel.Refresh()
	}
	lost, err := findLost(s, calls, func(c records.Call) bool { return wasDue || c.Key() == checked })
	if s.ReadOnly {
		return lost, err
	}
	if err == nil && len(lost) == 0 {
		s.State.Landmarks = landmarks
	}
	errs := []error{err}
	for _, c := range lost {
		// On a full node this takes a while, and those who wait should see it move.
		s.Lock.Note(fmt.Sprintf("%s for %s", c.Plugin, c.ContainerID))
		if err := runAndRetry(c, s.Lock.Files()); err != nil {
			s.State.ReplayDue = true
			errs = append(errs, fmt.Errorf("putting back %s's rules of %s: %w", c.Plugin, c.Attachment, err))
			if backend.Stalled(err) {
				break
			}
			continue
		}
		replayed = append(replayed, c)
	}
	if len(replayed) > 0 {
		// portmap puts its jump ahead of ours.
		s.Kernel.Refresh()
		errs = append(errs, s.Rules.CheckStamps(nil))
		s.State.DriftRepairs++
	}
	return replayed, errors.Join(errs...)
}

// findLost looks for the rules of an Unseen call only if it is suspect.
func findLost(s *session.Session, calls []records.Call, isSuspect func(records.Call) bool) (lost []records.Call, err error) {
	others := s.Kernel.Others()
	traces, unread := others.Read()
	claims := map[netip.Addr][]backend.Claim{}
	for _, c := range traces.Claims {
		claims[c.Addr] = append(claims[c.Addr], c)
	}
	errs := unread
	for _, c := range calls {
		gone := false
		switch {
		case c.Plugin == backend.Portmap:
			// What cannot be read may be there, and on nftables would be made twice.
			gone = len(unread) == 0 && !hasPorts(c, claims)
		case !c.Unseen || isSuspect(c):
			gone = slices.ContainsFunc(c.Addresses, func(addr netip.Addr) bool {
				admitted, err := others.Admits(addr)
				errs = append(errs, err)
				return err == nil && !admitted
			})
		}
		if gone {
			lost = append(lost, c)
		}
	}
	return lost, errors.Join(errs...)
}

// hasPorts expects each port to lead to one address of each family that it applies to.
func hasPorts(call records.Call, claims map[netip.Addr][]backend.Claim) bool {
	for _, port := range call.Ports {
		for _, inFamily := range []func(netip.Addr) bool{netip.Addr.Is4, netip.Addr.Is6} {
			i := slices.IndexFunc(call.Addresses, inFamily)
			if i < 0 || port.Addr.IsValid() && !inFamily(port.Addr) {
				continue
			}
			serves := func(c backend.Claim) bool {
				return isOwn(call, c) && !c.Unhooked && c.Port.Protocol == port.Protocol && c.Port.Port == port.Port
			}
			if !slices.ContainsFunc(claims[call.Addresses[i]], serves) {
				return false
			}
		}
	}
	return true
}

// runAndRetry allows for other containers' ADDs, which take no lock: after a
// reload they race with this one to make the plugin's shared chains.
func runAndRetry(c records.Call, lock []*os.File) error {
	const attempts = 3
	err := run(c, lock)
	for attempt := 1; attempt < attempts && err != nil && !backend.Stalled(err); attempt++ {
		err = run(c, lock)
	}
	return err
}

// run lets the plugin and its iptables inherit the node lock, which so outlives them.
func run(c records.Call, lock []*os.File) error {
	// Less than others wait for one holder of the lock.
	const limit = 15 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, c.Path)
	cmd.Stdin, cmd.Env, cmd.ExtraFiles = bytes.NewReader(c.Input), append(slices.Clip(c.Env), "CNI_COMMAND=ADD"), lock
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}, time.Second
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	output, err := cmd.CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %.300q", errors.Join(err, ctx.Err()), bytes.TrimSpace(output))
	}
	return nil
}
