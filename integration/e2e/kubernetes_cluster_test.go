//go:build e2e

package e2e_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const (
	kubeconfig   = "/etc/kubernetes/admin.conf"
	kubeConflist = "/etc/cni/net.d/10-pods.conflist"
	kubePodRange = "10.244.0.0/16"
)

// kubeCluster is a real control plane and two nodes, with plain bridge
// networking and a route to each node's pods.
type kubeCluster struct {
	outside *harness.Outside
	nodes   []*kubeNode // the first also runs the control plane
}

type kubeNode struct {
	*harness.Host
	proxyMode string
	podRange  string
}

func newKubeCluster() *kubeCluster {
	GinkgoHelper()
	c := &kubeCluster{outside: harness.NewOutside()}
	for i, mode := range []string{"iptables", "nftables"} {
		c.nodes = append(c.nodes, &kubeNode{
			Host:      c.outside.NewHost("proxy-" + mode),
			proxyMode: mode,
			podRange:  fmt.Sprintf("10.244.%d.0/24", i+1),
		})
	}
	token := rand.Text()
	for _, node := range c.nodes {
		node.WriteFile(kubeconfig, fmt.Sprintf(kubeconfigTemplate, c.nodes[0].Addr, token))
	}
	c.startAPIServer(token)
	for _, node := range c.nodes {
		c.wire(node)
		node.StartContainerd("k8s.io")
	}
	Eventually(func() (string, error) { return c.tryKubectl("get", "--raw", "/readyz") }, "3m", "1s").Should(Equal("ok"))

	c.startControllers()
	for _, node := range c.nodes {
		node.startKubelet()
	}
	Eventually(func() (string, error) {
		return c.tryKubectl("get", "nodes", "-o", `jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}`)
	}, "3m", "1s").Should(Equal("True True"))
	for _, node := range c.nodes {
		node.startKubeProxy()
	}
	return c
}

// The API server signs its own certificate, and is reachable only from the
// test's namespaces.
const kubeconfigTemplate = `apiVersion: v1
kind: Config
clusters: [{name: e2e, cluster: {server: "https://%s:6443", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: %q}}]
contexts: [{name: e2e, context: {cluster: e2e, user: admin}}]
current-context: e2e
`

func (c *kubeCluster) startAPIServer(token string) {
	GinkgoHelper()
	const keyFile, tokenFile = "/etc/kubernetes/service-accounts.key", "/etc/kubernetes/tokens.csv"
	host := c.nodes[0]
	host.WriteFile(keyFile, newSigningKey())
	host.WriteFile(tokenFile, token+",admin,admin,system:masters\n")
	// In memory, so that a busy disk cannot stall the cluster.
	host.Start("etcd", "etcd", "--data-dir=/run/etcd",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	host.Start("kube-apiserver", "kube-apiserver",
		"--etcd-servers=http://127.0.0.1:2379",
		"--advertise-address="+host.Addr,
		"--cert-dir=/etc/kubernetes/pki",
		"--token-auth-file="+tokenFile,
		"--authorization-mode=RBAC",
		"--allow-privileged=false",
		"--service-cluster-ip-range=10.96.0.0/16",
		"--service-account-issuer=e2e",
		"--service-account-key-file="+keyFile,
		"--service-account-signing-key-file="+keyFile)
}

func newSigningKey() string {
	GinkgoHelper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Expect(err).NotTo(HaveOccurred())
	der, err := x509.MarshalECPrivateKey(key)
	Expect(err).NotTo(HaveOccurred())
	return string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
}

func (c *kubeCluster) startControllers() {
	GinkgoHelper()
	host := c.nodes[0]
	host.Start("kube-controller-manager", "kube-controller-manager",
		"--kubeconfig="+kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--controllers=daemonset,endpointslice,garbagecollector,nodelifecycle,serviceaccount")
	host.Start("kube-scheduler", "kube-scheduler", "--kubeconfig="+kubeconfig, "--leader-elect=false", "--secure-port=0")
}

// wire gives a node its conflist and makes its pods reachable from everywhere.
func (c *kubeCluster) wire(node *kubeNode) {
	GinkgoHelper()
	node.WriteFile(kubeConflist, node.stockConflist())
	node.Sh(`echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables`)
	c.outside.Route(node.podRange, node.Host)
	for _, other := range c.nodes {
		if other != node {
			other.Run("ip", "route", "add", node.podRange, "via", node.Addr)
		}
	}
}

func (n *kubeNode) stockConflist() string {
	return fmt.Sprintf(`{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [
    {
      "type": "bridge", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
      "ipam": {"type": "host-local", "subnet": %q}
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`, n.podRange)
}

// protectKernelDefaults makes kubelet check the machine-wide sysctls and never
// write them. The rest lets it run inside another machine's limits.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
protectKernelDefaults: true
containerRuntimeEndpoint: unix://` + harness.ContainerdSocket + `
staticPodPath: /etc/kubernetes/manifests
fileCheckFrequency: 2s
enableServer: false
address: 127.0.0.1
readOnlyPort: 10255
healthzBindAddress: 127.0.0.1
authentication:
  webhook:
    enabled: false
authorization:
  mode: AlwaysAllow
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: 20000
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 1Mi
`

func (n *kubeNode) startKubelet() {
	GinkgoHelper()
	// Private files stand in for the sysctls whose values kubelet demands.
	for sysctl, value := range map[string]string{
		"kernel/panic": "10", "kernel/panic_on_oops": "1", "vm/overcommit_memory": "1", "vm/panic_on_oom": "0",
	} {
		n.Sh(`stand_in=$(mktemp -p /run); echo "$2" >"$stand_in"; mount --bind "$stand_in" "/proc/sys/$1"`, sysctl, value)
	}
	n.Run("mkdir", "/etc/kubernetes/manifests")
	n.WriteFile("/etc/kubernetes/kubelet.yaml", kubeletConfig)
	n.Start("kubelet", "kubelet", "--config=/etc/kubernetes/kubelet.yaml", "--kubeconfig="+kubeconfig, "--node-ip="+n.Addr)
}

func (n *kubeNode) startKubeProxy() {
	GinkgoHelper()
	n.Start("kube-proxy", "kube-proxy",
		"--kubeconfig="+kubeconfig, "--proxy-mode="+n.proxyMode, "--cluster-cidr="+kubePodRange, "--oom-score-adj=0",
		// Zero leaves the conntrack settings alone; the table's size is the machine's.
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0")
}

func (c *kubeCluster) tryKubectl(args ...string) (string, error) {
	return c.nodes[0].Try(append([]string{"kubectl", "--kubeconfig=" + kubeconfig}, args...)...)
}

func (c *kubeCluster) kubectl(args ...string) string {
	GinkgoHelper()
	out, err := c.tryKubectl(args...)
	Expect(err).NotTo(HaveOccurred())
	return out
}

// apply retries, because pods are refused until their service account is made.
func (c *kubeCluster) apply(manifest string) {
	GinkgoHelper()
	Eventually(func() error {
		_, err := c.nodes[0].TryInput(manifest, "kubectl", "--kubeconfig="+kubeconfig, "apply", "--validate=false", "-f", "-")
		return err
	}, "1m", "1s").Should(Succeed())
}
