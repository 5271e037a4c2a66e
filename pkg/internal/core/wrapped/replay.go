// Package wrapped looks after the rules of the plugins that the wrapper runs.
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

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Reading is the other plugins' rules at one moment.
type Reading struct {
	others backend.Others
	claims map[netip.Addr][]backend.Claim
	unread []error
}

// Read leaves it to Lost to tell of what cannot be read.
func Read(others backend.Others) Reading {
	traces, unread := others.Read()
	r := Reading{others: others, claims: map[netip.Addr][]backend.Claim{}, unread: unread}
	for _, c := range traces.Claims {
		r.claims[c.Addr] = append(r.claims[c.Addr], c)
	}
	return r
}

// Dropped returns a claim that IsDropped for one of the calls, if there is any.
func (r Reading) Dropped(calls []records.Call) (claim backend.Claim, found bool) {
	for _, call := range calls {
		for _, addr := range call.Addresses {
			if i := slices.IndexFunc(r.claims[addr], func(c backend.Claim) bool { return IsDropped(call, c) }); i >= 0 {
				return r.claims[addr][i], true
			}
		}
	}
	return backend.Claim{}, false
}

// Lost returns the calls whose rules are gone. It looks for those of an Unseen call only if that is suspect.
func (r Reading) Lost(calls []records.Call, isSuspect func(records.Call) bool) (lost []records.Call, err error) {
	errs := slices.Clone(r.unread)
	for _, c := range calls {
		gone := false
		switch {
		case c.Plugin == backend.Portmap:
			// What cannot be read may be there, and on nftables would be made twice.
			gone = len(r.unread) == 0 && !hasPorts(c, r.claims)
		case !c.Unseen || isSuspect(c):
			gone = slices.ContainsFunc(c.Addresses, func(addr netip.Addr) bool {
				admitted, err := r.others.Admits(addr)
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
				return IsOwn(call, c) && !c.Unhooked && c.Port.Protocol == port.Protocol && c.Port.Port == port.Port
			}
			if !slices.ContainsFunc(claims[call.Addresses[i]], serves) {
				return false
			}
		}
	}
	return true
}

// IsOwn reports whether a claim is portmap's for the call's container ID.
func IsOwn(call records.Call, c backend.Claim) bool {
	return c.Plugin == backend.Portmap && (c.Owner.ContainerID == call.ContainerID || c.Object == call.PortmapChain())
}

// IsDropped reports whether a claim leads to the call's container from a port that the call does not have.
func IsDropped(call records.Call, c backend.Claim) bool {
	isAsked := c.Port.Port == 0 || slices.ContainsFunc(call.Ports, c.Port.LeadsLike)
	return call.Plugin == backend.Portmap && slices.Contains(call.Addresses, c.Addr) && !isAsked && IsOwn(call, c)
}

// Replay makes a call again. It allows for other containers' ADDs, which take no
// lock: after a reload they race with this one to make the plugin's shared chains.
func Replay(c records.Call, lock []*os.File) error {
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
