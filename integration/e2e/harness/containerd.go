package harness

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// ContainerdSocket is where a host's containerd serves CRI.
const ContainerdSocket = "/run/containerd/containerd.sock"

const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + Image + `"
  disable_apparmor = true
  # Lowering the score takes CAP_SYS_RESOURCE, which a sandbox may lack.
  restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
  conf_dir = "/etc/cni/net.d"
`

// StartContainerd starts containerd and imports [Image] into one of its
// namespaces: "default" for ctr, "k8s.io" for CRI.
func (h *Host) StartContainerd(namespace string) *Daemon {
	GinkgoHelper()
	h.WriteFile("/etc/containerd/config.toml", containerdConfig)
	daemon := h.Start("containerd", "containerd")
	Eventually(func() (string, error) { return h.Try("ctr", "version") }, "60s", "100ms").Should(ContainSubstring("Server"))
	h.Run("ctr", "--namespace", namespace, "images", "import", h.ImageArchive())
	return daemon
}
