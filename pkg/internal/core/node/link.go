package node

import (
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
