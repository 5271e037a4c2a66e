//go:build e2e

package e2e_test

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/version"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// nomadBridgeConflist is what Nomad builds for mode = "bridge". A spec compares
// it with what the real agent sends.
const nomadBridgeConflist = `{"cniVersion": "0.4.0", "name": "nomad", "plugins": [
	{"type": "loopback"},
	{"type": "bridge", "bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true, "hairpinMode": false,
	 "ipam": {"type": "host-local", "dataDir": "/var/run/cni", "ranges": [[{"subnet": "172.26.64.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
	{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
	{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}
]}`

// remotePlugins lets libcni, in the test process, run plugins on a machine.
type remotePlugins struct {
	version.PluginDecoder

	machine *harness.Machine
}

func (r *remotePlugins) FindInPath(plugin string, folders []string) (string, error) {
	return r.machine.Try("sh", "-c", `PATH=$1 command -v "$2"`, "sh", strings.Join(folders, ":"), plugin)
}

func (r *remotePlugins) ExecPlugin(_ context.Context, plugin string, stdin []byte, environ []string) ([]byte, error) {
	cniVariables := slices.DeleteFunc(environ, func(pair string) bool { return !strings.HasPrefix(pair, "CNI_") })
	stdout, err := r.machine.TryInput(string(stdin), slices.Concat([]string{"env"}, cniVariables, []string{plugin})...)
	return []byte(stdout), err
}

// bareRuntime makes containers that are only a network namespace and a server,
// where a real runtime would be too slow. It names ip by its path, because in
// a guest busybox would run its own.
type bareRuntime struct {
	machine *harness.Machine
	cni     *libcni.CNIConfig
	network *libcni.NetworkConfigList
}

func newBareRuntime(m *harness.Machine, network conflist, cniPath ...string) *bareRuntime {
	GinkgoHelper()
	list, err := libcni.ConfListFromBytes([]byte(network.text()))
	Expect(err).NotTo(HaveOccurred())
	return &bareRuntime{m, libcni.NewCNIConfigWithCacheDir(cniPath, GinkgoT().TempDir(), &remotePlugins{machine: m}), list}
}

type bareContainer struct {
	workload

	runtime *bareRuntime
	conf    libcni.RuntimeConf
}

// create makes a container that answers with its ID on the given host ports,
// TCP and UDP. Its servers are one process group.
func (r *bareRuntime) create(id string, hostPorts ...int) *bareContainer {
	GinkgoHelper()
	netns := path.Join("/run/netns", id)
	r.machine.Sh(`/usr/sbin/ip netns add "$1"
		setsid nsenter --net="$2" sh -c "$3" "$1" >/dev/null 2>&1 </dev/null &
		echo $! >"/run/$1.pid"
		until [ "$(grep -l ':0050 ' /proc/$!/net/tcp* /proc/$!/net/udp | wc -l)" = 2 ]; do sleep 0.1; done`, id, netns, nameServer)
	c := &bareContainer{
		workload: workload{r.machine, []string{"nsenter", "--net=" + netns}},
		runtime:  r,
		conf:     libcni.RuntimeConf{ContainerID: id, NetNS: netns, IfName: "eth0"},
	}
	var mappings []map[string]any
	for _, port := range hostPorts {
		for _, protocol := range []string{"tcp", "udp"} {
			mappings = append(mappings, map[string]any{"HostPort": port, "ContainerPort": 80, "Protocol": protocol})
		}
	}
	if mappings != nil {
		c.conf.CapabilityArgs = map[string]any{"portMappings": mappings}
	}
	return c
}

func (r *bareRuntime) run(id string, hostPorts ...int) *bareContainer {
	GinkgoHelper()
	c := r.create(id, hostPorts...)
	Expect(c.add()).To(Succeed())
	return c
}

func (c *bareContainer) add() error {
	_, err := c.runtime.cni.AddNetworkList(context.Background(), c.runtime.network, &c.conf)
	return err
}

func (c *bareContainer) check() error {
	return c.runtime.cni.CheckNetworkList(context.Background(), c.runtime.network, &c.conf)
}

func (c *bareContainer) del() error {
	return c.runtime.cni.DelNetworkList(context.Background(), c.runtime.network, &c.conf)
}

// vanish ends the container with no DEL.
func (c *bareContainer) vanish() {
	GinkgoHelper()
	c.machine.Sh(`/usr/sbin/ip -n "$1" link delete eth0; kill -TERM "-$(cat "/run/$1.pid")"; /usr/sbin/ip netns delete "$1"`, c.conf.ContainerID)
}
