package cli

import (
	"os/exec"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// A Kubernetes library registers its types when the process starts, and each
// container's start would pay for that. They belong to ip-masq-kube.
func TestThePluginLinksNoKubernetesLibrary(t *testing.T) {
	g := NewWithT(t)
	output, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "ip-masq/plugins/ip-masq").Output()
	g.Expect(err).NotTo(HaveOccurred())
	packages := strings.Fields(string(output))
	g.Expect(packages).To(ContainElement("ip-masq/pkg/internal/core/node"))
	for _, name := range packages {
		// knftables comes with bridge's own masquerade, and has nothing of the API.
		if name != "sigs.k8s.io/knftables" {
			g.Expect(name).NotTo(ContainSubstring("k8s.io/"))
		}
	}
}
