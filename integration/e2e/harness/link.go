package harness

import . "github.com/onsi/ginkgo/v2"

// AddLink gives the host a second link to the outside. It has that name at both ends, and is up at the outside's.
func (h *Host) AddLink(name string) {
	GinkgoHelper()
	h.outside.Run("ip", "link", "add", "name", name, "up", "type", "veth", "peer", "name", name, "netns", h.pid())
}
