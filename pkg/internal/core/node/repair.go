package node

import (
	"errors"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/session"
	"ip-masq/pkg/internal/core/wrapped"
)

// Repair makes the kernel follow an attachment's live record again, and brings
// back what the wrapper's plugins have lost.
func (n *Node) Repair(a names.Attachment) error {
	return n.host.Locked("CHECK "+a.ContainerID, func(s *session.Session) error {
		r, err := n.host.Records.Load(a.Key())
		if err != nil || r == nil || !s.Liveness.IsLive(r) {
			return err
		}
		faults, err := s.Faults(r)
		if len(faults) > 0 {
			_, pathErr := s.Rules.SettlePaths()
			if err = errors.Join(pathErr, s.Guard.Converge(), s.Rules.Repair(s.Rules.Needed(r), faults)); err == nil {
				n.host.Logs.About(a, r.Log()).Info("repaired", "drift", words.Summary(faults))
			}
		}
		afterRepair(s)
		_, replayErr := wrapped.Replay(s, a.Key())
		return errors.Join(err, replayErr)
	})
}
