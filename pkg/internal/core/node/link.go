package node

import (
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/links"
)

// Link ends an ADD that awaits its link. It is not done if the record has gone meanwhile.
func (n *Node) Link(a names.Attachment, veth links.Link) (done bool, err error) {
	err = n.changing("ADD "+a.ContainerID, func(h *hold) error {
		old, err := h.Records.Load(a.Key())
		if err != nil || old == nil || old.Dead || !old.AwaitsLink {
			return err
		}
		r := *old
		r.HostLink, r.AwaitsLink = veth, false
		if err := h.Records.Update(&r); err != nil {
			return err
		}
		done = true
		member := h.Members(&r)[0]
		return h.converge(scope{adding: &member, isNew: true, linking: true}).ownError(h.Logs.About(a, r.Log()))
	})
	return done, err
}

// Unlink announces that the runtime is about to remove a running container's interface, and that a
// DEL follows. A sweep in between would take the container for dead, and end its open connections.
func (n *Node) Unlink(a names.Attachment) error {
	return n.changing("DEL "+a.ContainerID, func(h *hold) error {
		r, err := h.Records.Load(a.Key())
		if err != nil || r == nil || !h.Liveness.IsLive(r) {
			return err
		}
		r.Unlinked = time.Now().UTC()
		return h.Records.Update(r)
	})
}
