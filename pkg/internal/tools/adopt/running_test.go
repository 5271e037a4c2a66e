package adopt

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/conflist"
)

func writeFiles(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, text := range files {
		NewWithT(t).Expect(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755)).To(Succeed())
		NewWithT(t).Expect(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)).To(Succeed())
	}
	return dir
}

func TestFlannelsLeasesCarryTheClusterRange(t *testing.T) {
	g := NewWithT(t)
	dir := writeFiles(t, map[string]string{
		"subnet.env":                 "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.3.1/24\nFLANNEL_IPV6_SUBNET=fd42:3::1/64\n",
		"overlay/10.42.3.7":          "web\r\nnet1",
		"overlay/fd42:3::7":          "web\r\nnet1",
		"overlay/10.42.3.8":          "ancient",
		"overlay/10.42.3.9":          "",
		"overlay/10.99.0.2":          "of-an-old-subnet\r\neth0",
		"overlay/last_reserved_ip.0": "10.42.3.9",
	})
	list, err := conflist.Parse("overlay.conf", fmt.Sprintf(
		`{"name": "overlay", "type": "flannel", "subnetFile": %q, "ipam": {"dataDir": %q}}`, dir+"/subnet.env", dir))
	g.Expect(err).NotTo(HaveOccurred())
	containers, err := leaseHolders(list.Network())
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(containers).To(HaveLen(2))
	g.Expect(containers[0].Attachment).To(Equal(names.Attachment{Network: "overlay", ContainerID: "web", IfName: "net1"}))
	g.Expect(json.Marshal(containers[0].result)).To(MatchJSON(`{"cniVersion": "1.1.0",
		"ips": [{"address": "10.42.3.7/24"}, {"address": "fd42:3::7/64"}], "routes": [{"dst": "10.42.0.0/16"}]}`))
	g.Expect(containers[1].Attachment).To(Equal(names.Attachment{Network: "overlay", ContainerID: "ancient", IfName: "eth0"}))
}
