package node

import (
	"errors"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/replay"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

func (n *Node) locked(purpose string, change func(*session.Session) error) error {
	s, err := n.host.Begin(purpose)
	if err != nil {
		return err
	}
	defer s.End()
	return change(s)
}

// DelBridgeRules removes what bridge's ipMasq made for a container that is
// older than the wrapper, unless another of its interfaces is still live.
func (n *Node) DelBridgeRules(a names.Attachment) error {
	return n.locked("DEL "+a.ContainerID, func(s *session.Session) error {
		all, _, err := n.host.Records.All()
		if err != nil || slices.ContainsFunc(all, func(r *records.Record) bool {
			return r.Network == a.Network && r.ContainerID == a.ContainerID && s.Liveness.IsLive(r)
		}) {
			return err
		}
		others := s.Kernel.Others()
		traces, unread := others.Read()
		own := slices.DeleteFunc(slices.Concat(traces.Claims, traces.Orphans), func(c backend.Claim) bool {
			named := c.Owner.ContainerID == a.ContainerID || c.IDIsCut && c.Owner.ContainerID != "" && strings.HasPrefix(a.ContainerID, c.Owner.ContainerID)
			return c.Object != a.BridgeChain() && (c.Plugin != backend.Bridge || c.Owner.Network != a.Network || !named)
		})
		return errors.Join(append(unread, others.Remove(own))...)
	})
}

// NoteChain records whose a chain is, or with the zero Attachment that it is gone.
func (n *Node) NoteChain(chain string, owner names.Attachment) error {
	return n.locked("mapping "+chain, func(*session.Session) error { return n.host.Records.NoteChain(chain, owner) })
}

// Remember keeps a call for after a firewall reload.
func (n *Node) Remember(call records.Call) error {
	return n.locked("ADD "+call.ContainerID, func(s *session.Session) error {
		call.BootID = s.State.BootID
		return n.host.Records.SaveCall(call)
	})
}

// Forget returns once the call is not being made again, and never will be.
func (n *Node) Forget(a names.Attachment, plugin backend.Plugin) error {
	if !n.host.Records.HasCall(a.Key(), plugin) {
		return nil
	}
	if s, err := n.host.Begin("DEL " + a.ContainerID); err == nil {
		defer s.End()
	}
	return n.host.Records.ForgetCall(a.Key(), plugin)
}

// Knows reports whether an attachment has a record.
func (n *Node) Knows(a names.Attachment) bool {
	r, _ := n.host.Records.Load(a.Key())
	return r != nil
}

// Repair makes the kernel follow an attachment's live record again, and brings
// back what the wrapper's plugins have lost.
func (n *Node) Repair(a names.Attachment) error {
	return n.locked("CHECK "+a.ContainerID, func(s *session.Session) error {
		r, err := n.host.Records.Load(a.Key())
		if err != nil || r == nil || !s.Liveness.IsLive(r) {
			return err
		}
		faults, err := s.Rules.Faults(r)
		if len(faults) > 0 {
			if err = s.Rules.Reconcile(s.Rules.Needed(r), ruleset.Goal{Live: true, Thorough: true}); err == nil {
				n.host.Logs.About(a, r.Log()).Info("repaired", "drift", words.Summary(faults))
			}
		}
		_, replayErr := replay.Lost(s, a.Key())
		return errors.Join(err, replayErr)
	})
}

// HasComments reports whether the node's own iptables can tag rules. It waits
// for the lock only if that has not been probed yet.
func (n *Node) HasComments() (has bool, err error) {
	s, err := n.host.Peek()
	if err != nil {
		return false, err
	}
	has, err = s.Rules.HasComments()
	s.End()
	if errors.Is(err, backend.ErrNotProbed) {
		err = n.locked("probe", func(s *session.Session) (err error) {
			has, err = s.Rules.HasComments()
			return err
		})
	}
	return has, err
}
