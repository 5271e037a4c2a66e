// Package wrapped looks after the rules of the plugins that the wrapper runs.
package wrapped

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Plugins is bridge, portmap and firewall on one node.
type Plugins struct{ Host session.Host }

// DelBridgeRules removes what bridge's ipMasq made for a container that is
// older than the wrapper, unless another of its interfaces is still live.
func (p Plugins) DelBridgeRules(a names.Attachment) error {
	return p.Host.Locked("DEL "+a.ContainerID, func(s *session.Session) error {
		all, _, err := p.Host.Records.All()
		isSibling := func(r *records.Record) bool {
			return r.Network == a.Network && r.ContainerID == a.ContainerID && s.Liveness.IsLive(r)
		}
		if err != nil || slices.ContainsFunc(all, isSibling) {
			return err
		}
		return remove(s, func(c backend.Claim) bool {
			return c.Object == a.BridgeChain() || c.Plugin == backend.Bridge && c.Owner.Network == a.Network && c.MayName(a.ContainerID)
		})
	})
}

func remove(s *session.Session, unwanted func(backend.Claim) bool) error {
	others := s.Kernel.Others()
	traces, unread := others.Read()
	claims := slices.DeleteFunc(slices.Concat(traces.Claims, traces.Orphans), func(c backend.Claim) bool { return !unwanted(c) })
	if len(claims) > 0 {
		unread = append(unread, s.Host.Records.ForgetPorts())
	}
	return errors.Join(append(unread, others.Remove(claims))...)
}

// Prepare comes before a plugin's ADD. It forgets the attachment's earlier call,
// and removes the ports that its ID had at the same address and has no more:
// portmap would leave them, and some iptables take one for its new rule.
func (p Plugins) Prepare(call records.Call) error {
	hadCall := p.Host.Records.HasCall(call.Key(), call.Plugin)
	err := p.Forget(call.Attachment, call.Plugin)
	if len(call.Ports) > 0 && call.Plugin == backend.Portmap {
		err = errors.Join(err, p.freePorts(call))
	}
	if call.Plugin != backend.Portmap || !hadCall && !p.isWatched(call) {
		return err
	}
	return errors.Join(err, p.Host.Locked("ADD "+call.ContainerID, func(s *session.Session) error {
		return remove(s, func(c backend.Claim) bool {
			return isOwn(call, c) && slices.Contains(call.Addresses, c.Addr) && c.Port.Port != 0 && !slices.ContainsFunc(call.Ports, c.Port.LeadsLike)
		})
	}))
}

// freePorts sweeps if another claims one of the call's ports. Under the wrapper
// our ADD is part of bridge's, which is told of none.
func (p Plugins) freePorts(call records.Call) error {
	return p.Host.Locked("ADD "+call.ContainerID, func(s *session.Session) error {
		r, err := p.Host.Records.Load(call.Key())
		if err != nil || r == nil || !r.Wrapped || !s.Liveness.IsLive(r) {
			return err
		}
		rev, err := p.Host.Revisions.Of(r)
		if err != nil {
			return err
		}
		s.LogTo(r.Log())
		request := sweep.Request{Network: r.Network, OnlyOurs: !rev.Settings.Sweep, Adding: sweep.Adding{Key: r.Key(), Ports: call.Ports, KnowsPorts: true}}
		if sweep.LookForSuspects(s, r, request) != sweep.Due {
			return nil
		}
		report, err := sweep.Run(s, request)
		return errors.Join(append(report.Warnings, err)...)
	})
}

func isOwn(call records.Call, c backend.Claim) bool {
	return c.Plugin == backend.Portmap && (c.Owner.ContainerID == call.ContainerID || c.Object == call.PortmapChain())
}

// isWatched reports whether the last sweep saw a port lead to one of the addresses.
func (p Plugins) isWatched(call records.Call) bool {
	bootID, _ := records.BootID()
	watched := p.Host.Records.State(bootID).Network(call.Network).Watched
	return slices.ContainsFunc(call.Addresses, func(addr netip.Addr) bool { return slices.Contains(watched, addr) })
}

// NoteChain records whose a chain is, or with the zero Attachment that it is gone.
func (p Plugins) NoteChain(chain string, owner names.Attachment) error {
	return p.Host.Locked("mapping "+chain, func(*session.Session) error { return p.Host.Records.NoteChain(chain, owner) })
}

// Remember keeps a call for after a firewall reload.
func (p Plugins) Remember(call records.Call) error {
	return p.Host.Locked("ADD "+call.ContainerID, func(s *session.Session) error {
		call.BootID = s.State.BootID
		// The plugin may have filled a chain that had no rule, and so no landmark.
		if !s.Kernel.Others().Unmoved(s.State.Landmarks) {
			s.State.Landmarks = nil
		}
		return p.Host.Records.SaveCall(call)
	})
}

// Forget returns once the call is not being made again, and never will be.
func (p Plugins) Forget(a names.Attachment, plugin backend.Plugin) error {
	if !p.Host.Records.HasCall(a.Key(), plugin) {
		return nil
	}
	if s, err := p.Host.Begin("DEL " + a.ContainerID); err == nil {
		defer s.End()
	}
	return p.Host.Records.ForgetCall(a.Key(), plugin)
}

// Knows reports whether an attachment has a record.
func (p Plugins) Knows(a names.Attachment) bool {
	r, _ := p.Host.Records.Load(a.Key())
	return r != nil
}

// HasComments reports whether the node's own iptables can tag rules. It waits
// for the lock only if that has not been probed yet.
func (p Plugins) HasComments() (has bool, err error) {
	s, err := p.Host.Peek()
	if err != nil {
		return false, err
	}
	has, err = s.Rules.HasComments()
	s.End()
	if errors.Is(err, backend.ErrNotProbed) {
		err = p.Host.Locked("probe", func(s *session.Session) (err error) {
			has, err = s.Rules.HasComments()
			return err
		})
	}
	return has, err
}
