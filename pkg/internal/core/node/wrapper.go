package node

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/core/wrapped"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// DelBridgeRules removes what bridge's ipMasq made for a container that is
// older than the wrapper, unless another of its interfaces is still live.
func (n *Node) DelBridgeRules(a names.Attachment) error {
	return n.changing("DEL "+a.ContainerID, func(h *hold) error {
		all, _, err := h.Records.All()
		isSibling := func(r *records.Record) bool {
			return r.Network == a.Network && r.ContainerID == a.ContainerID && h.Liveness.IsLive(r)
		}
		if err != nil || slices.ContainsFunc(all, isSibling) {
			return err
		}
		return h.removeClaims(func(c backend.Claim) bool {
			return c.Object == a.BridgeChain() || c.Plugin == backend.Bridge && c.Owner.Network == a.Network && c.MayName(a.ContainerID)
		})
	})
}

func (h *hold) removeClaims(unwanted func(backend.Claim) bool) error {
	others := h.Kernel.Others()
	traces, unread := others.Read()
	claims := slices.DeleteFunc(slices.Concat(traces.Claims, traces.Orphans), func(c backend.Claim) bool { return !unwanted(c) })
	if len(claims) > 0 {
		unread = append(unread, h.Records.ForgetPorts())
	}
	return errors.Join(append(unread, others.Remove(claims))...)
}

// PrepareCall comes before a wrapped plugin's ADD. It forgets the attachment's earlier call,
// and removes the ports that its ID had at the same address and has no more:
// portmap would leave them, and some iptables take one for its new rule.
func (n *Node) PrepareCall(call records.Call) error {
	hadCall := n.host.Records.HasCall(call.Key(), call.Plugin)
	err := n.ForgetCall(call.Attachment, call.Plugin)
	if len(call.Ports) > 0 && call.Plugin == backend.Portmap {
		err = errors.Join(err, n.freePorts(call))
	}
	if call.Plugin != backend.Portmap || !hadCall && !n.isWatched(call) {
		return err
	}
	return errors.Join(err, n.changing("ADD "+call.ContainerID, func(h *hold) error {
		return h.removeClaims(func(c backend.Claim) bool { return wrapped.IsDropped(call, c) })
	}))
}

// freePorts sweeps if another claims one of the call's ports. Under the wrapper
// our ADD is part of bridge's, which is told of none.
func (n *Node) freePorts(call records.Call) error {
	return n.changing("ADD "+call.ContainerID, func(h *hold) error {
		r, err := h.Records.Load(call.Key())
		if err != nil || r == nil || !r.Wrapped || !h.Liveness.IsLive(r) {
			return err
		}
		rev, err := h.Revisions.Of(r)
		if err != nil {
			return err
		}
		h.logTo(r.Log())
		request := sweep.Request{Network: r.Network, OnlyOurs: !rev.Settings.Sweep, Adding: sweep.Adding{Key: r.Key(), Ports: call.Ports, KnowsPorts: true}}
		done := h.converge(scope{sweep: &request, newcomer: r})
		return errors.Join(append(done.swept.Warnings, done.allErrors())...)
	})
}

// isWatched reports whether the last sweep saw a port lead to one of the addresses.
func (n *Node) isWatched(call records.Call) bool {
	bootID, _ := records.BootID()
	watched := n.host.Records.State(bootID).Network(call.Network).Watched
	return slices.ContainsFunc(call.Addresses, func(addr netip.Addr) bool { return slices.Contains(watched, addr) })
}

// NoteChain records whose a chain is, or with the zero Attachment that it is gone.
func (n *Node) NoteChain(chain string, owner names.Attachment) error {
	return n.changing("mapping "+chain, func(h *hold) error { return h.Records.NoteChain(chain, owner) })
}

// RememberCall keeps one for after a firewall reload.
func (n *Node) RememberCall(call records.Call) error {
	return n.changing("ADD "+call.ContainerID, func(h *hold) error {
		call.BootID = h.State.BootID
		// The plugin may have filled a chain that had no rule, and so no handle.
		if !h.Kernel.Others().NotReloaded(h.State.RuleHandles) {
			h.State.RuleHandles = nil
		}
		return h.Records.SaveCall(call)
	})
}

// ForgetCall returns once the call is not being made again, and never will be.
func (n *Node) ForgetCall(a names.Attachment, plugin backend.Plugin) error {
	if !n.host.Records.HasCall(a.Key(), plugin) {
		return nil
	}
	if n.changing("DEL "+a.ContainerID, func(h *hold) error { return h.Records.ForgetCall(a.Key(), plugin) }) == nil {
		return nil
	}
	// The plugin's DEL follows, with the lock or without.
	return n.host.Records.ForgetCall(a.Key(), plugin)
}

// Knows reports whether an attachment has a record.
func (n *Node) Knows(a names.Attachment) bool {
	r, _ := n.host.Records.Load(a.Key())
	return r != nil
}

// HasComments reports whether the node's own iptables can tag rules. It waits
// for the lock only if that has not been probed yet.
func (n *Node) HasComments() (has bool, err error) {
	ask := func(v *View) (err error) {
		has, err = v.Rules.HasComments()
		return err
	}
	err = n.Peek(ask)
	if errors.Is(err, backend.ErrNotProbed) {
		err = n.changing("probe", func(h *hold) error { return ask(&h.View) })
	}
	return has, err
}
