package harness

import (
	"fmt"

	. "github.com/onsi/ginkgo/v2"
)

// Kill cuts the host's power for good. It takes its link too, since a socket
// of the spec's may keep the network namespace, whose kernel would go on answering.
func (h *Host) Kill() {
	GinkgoHelper()
	h.outside.Run("ip", "link", "delete", fmt.Sprintf("host%d-%d", h.number, h.boots))
	h.powerOff()
}
