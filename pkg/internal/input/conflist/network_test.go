package conflist

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// writeFiles fills a new folder. "$DIR" in a text stands for it.
func writeFiles(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		NewWithT(t).Expect(os.MkdirAll(filepath.Dir(path), 0o755)).To(Succeed())
		NewWithT(t).Expect(os.WriteFile(path, []byte(strings.ReplaceAll(text, "$DIR", dir)), 0o644)).To(Succeed())
	}
	return dir
}

func TestEveryKindOfNetworkIsFound(t *testing.T) {
	dir := writeFiles(t, map[string]string{
		"00-meta.conf": `{"name": "meta", "type": "multus", "delegates": [
			{"name": "pods", "plugins": [{"type": "calico"}, {"type": "ip-masq"}]}, {"name": "side", "type": "macvlan"}]}`,
		"10-overlay.conflist": `{"name": "overlay", "plugins": [{"type": "flannel", "subnetFile": "$DIR/subnet.env"}]}`,
		"subnet.env":          "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.3.1/24\n",
		"overlay/50-nat.conf": `{"type": "ip-masq"}`,
		"20-closed.conflist":  `{"name": "closed", "loadOnlyInlinedPlugins": true, "plugins": [{"type": "flannel", "subnetFile": "/", "delegate": {"type": "ipvlan"}}]}`,
		"closed/50-nat.conf":  `{"type": "ip-masq"}`,
		"30-torn.conflist":    `{"name": "torn", "plugins": [`,
		"40-parts.conflist":   `{"name": "parts"}`,
		"parts/1.conf":        `{"name": "no-network", "type": "ptp", "ipam": {"type": "dhcp"}}`,
		"default/nerdctl-web.conflist": `{"name": "web", "plugins": [{"type": "loopback"},
			{"type": "bridge", "bridge": "br-web", "ipam": {"type": "host-local", "dataDir": "/leases", "ranges": [[{"subnet": "10.4.1.0/24"}]]}}]}`,
	})
	var found []string
	for _, n := range (Layout{Runtimes: []Runtime{{ConfDir: dir}}}).Networks() {
		found = append(found, strings.ReplaceAll(fmt.Sprintf("{%s %s %s %v %v %t %s %t}", n.Name, n.Path, n.Store, n.Subnets, n.Routes, n.Veths, n.Bridge, n.HasEntry), dir+"/", ""))
	}
	NewWithT(t).Expect(found).To(Equal([]string{
		"{meta 00-meta.conf  [] [] false  false}",
		"{pods 00-meta.conf  [] [] true  true}",
		"{side 00-meta.conf  [] [] false  false}",
		"{overlay 10-overlay.conflist /var/lib/cni/networks/overlay [10.42.3.0/24] [10.42.0.0/16] true cni0 true}",
		"{closed 20-closed.conflist /var/lib/cni/networks/closed [] [] false  false}",
		"{parts 40-parts.conflist  [] [] true  false}",
		"{web default/nerdctl-web.conflist /leases/web [10.4.1.0/24] [] true br-web false}",
	}))
}

func TestWhoMasqueradesWithoutUs(t *testing.T) {
	dir := writeFiles(t, map[string]string{"on": "FLANNEL_IPMASQ=true\n", "off": "FLANNEL_IPMASQ=false\n"})
	for plugin, want := range map[string]bool{
		`"type": "bridge", "ipMasq": true`:                   true,
		`"type": "bridge", "ipMasq": false`:                  false,
		`"type": "ptp"`:                                      false,
		`"type": "flannel", "subnetFile": "` + dir + `/off"`: true,
		`"type": "flannel", "subnetFile": "` + dir + `/on", "delegate":{"ipMasq":false}`:  true,
		`"type": "flannel", "subnetFile": "` + dir + `/off", "delegate":{"ipMasq":false}`: false,
	} {
		list := mustParse(t, `{"name": "a", "plugins": [{"type": "loopback"}, {`+plugin+`}]}`)
		NewWithT(t).Expect(list.Main().Masquerades()).To(Equal(want), plugin)
	}
}
