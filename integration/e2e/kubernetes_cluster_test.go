//go:build e2e

package e2e_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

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
	outside   *harness.Outside
	nodes     []*kubeNode // the first also runs the control plane
	families  families
	token     string
	apiServer *harness.Daemon
}

type families int

const (
	ipv4Only families = iota
	dualStack
)

type kubeNode struct {
	*harness.Host
	proxyMode string
	podRange  string
	// ipMasq is bridge's setting in the stock conflist.
	ipMasq bool
	// podRanges has podRange, and on dual-stack one for IPv6.
	podRanges []string
}

func newKubeCluster(f families) *kubeCluster {
	GinkgoHelper()
	c := &kubeCluster{outside: harness.NewOutside(), families: f, token: rand.Text()}
	c.addNode("proxy-iptables", "iptables")
	c.startControlPlane()
	c.addNode("proxy-nftables", "nftables")
	c.awaitAPIServer()
	c.startControllers()
	for _, node := range c.nodes {
		c.join(node, "")
	}
	for _, node := range c.nodes {
		c.awaitReady(node)
	}
	return c
}

// addNode makes a machine that is wired to the others, and is no Node yet.
func (c *kubeCluster) addNode(name, proxyMode string) *kubeNode {
	GinkgoHelper()
	number := len(c.nodes) + 1
	node := &kubeNode{Host: c.outside.NewHost(name), proxyMode: proxyMode, ipMasq: true, podRange: fmt.Sprintf("10.244.%d.0/24", number)}
	node.podRanges = []string{node.podRange}
	if c.families == dualStack {
		node.podRanges = append(node.podRanges, fmt.Sprintf("fd00:244:%d::/64", number))
	}
	c.wire(node)
	c.nodes = append(c.nodes, node)
	node.WriteFile(kubeconfig, fmt.Sprintf(kubeconfigTemplate, c.nodes[0].Addr, c.token))
	node.StartContainerd("k8s.io")
	return node
}

// join registers a Node with its ranges and taints, the inside of a YAML list.
func (c *kubeCluster) join(node *kubeNode, taints string) {
	GinkgoHelper()
	c.apply(fmt.Sprintf("{apiVersion: v1, kind: Node, metadata: {name: %s}, spec: {podCIDR: %s, podCIDRs: ['%s'], taints: [%s]}}",
		node.Name, node.podRange, strings.Join(node.podRanges, "', '"), taints))
	addresses := []string{node.Addr, node.Addr6}[:len(node.podRanges)]
	node.startKubelet(strings.Join(addresses, ","))
}

func (c *kubeCluster) awaitReady(node *kubeNode) {
	GinkgoHelper()
	Eventually(func() (string, error) {
		return c.tryKubectl("get", "node", node.Name, "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
	}, "3m", "1s").Should(Equal("True"))
	node.startKubeProxy()
}

func (c *kubeCluster) awaitAPIServer() {
	GinkgoHelper()
	Eventually(func() (string, error) { return c.tryKubectl("get", "--raw", "/readyz") }, "3m", "1s").Should(Equal("ok"))
}

func (n *kubeNode) importImage(archive string) {
	GinkgoHelper()
	n.Run("ctr", "--namespace=k8s.io", "images", "import", archive)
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

const keyFile, tokenFile = "/etc/kubernetes/service-accounts.key", "/etc/kubernetes/tokens.csv"

func (c *kubeCluster) startControlPlane() {
	GinkgoHelper()
	host := c.nodes[0]
	host.WriteFile(keyFile, newSigningKey())
	host.WriteFile(tokenFile, c.token+",admin,admin,system:masters\n")
	// In memory, so that a busy disk cannot stall the cluster.
	host.Start("etcd", "etcd", "--data-dir=/run/etcd",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	c.startAPIServer()
}

func (c *kubeCluster) startAPIServer() {
	GinkgoHelper()
	host := c.nodes[0]
	c.apiServer = host.Start("kube-apiserver", "kube-apiserver",
		"--etcd-servers=http://127.0.0.1:2379",
		"--advertise-address="+host.Addr,
		"--cert-dir=/etc/kubernetes/pki",
		"--token-auth-file="+tokenFile,
		"--authorization-mode=RBAC",
		"--allow-privileged=false",
		"--kubelet-preferred-address-types=InternalIP",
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
		"--controllers=daemonset,endpointslice,garbagecollector,namespace,nodelifecycle,podgc,serviceaccount,statefulset,root-ca-cert-publisher",
		"--root-ca-file=/etc/kubernetes/pki/apiserver.crt")
	host.Start("kube-scheduler", "kube-scheduler", "--kubeconfig="+kubeconfig, "--leader-elect=false", "--secure-port=0")
}

// wire gives a node its conflist and makes its pods reachable from everywhere.
func (c *kubeCluster) wire(node *kubeNode) {
	GinkgoHelper()
	node.WriteFile(kubeConflist, node.stockConflist())
	node.Sh(`echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables`)
	if c.families == dualStack {
		node.Sh(`echo 1 >/proc/sys/net/ipv6/conf/all/forwarding`)
	}
	for _, podRange := range node.podRanges {
		c.outside.Route(podRange, node.Host)
	}
	for _, other := range c.nodes {
		other.routeTo(node)
		node.routeTo(other)
	}
}

func (n *kubeNode) routeTo(other *kubeNode) {
	GinkgoHelper()
	for i, podRange := range other.podRanges {
		n.Run("ip", "route", "add", podRange, "via", []string{other.Addr, other.Addr6}[i])
	}
}

func (n *kubeNode) stockConflist() string {
	return fmt.Sprintf(`{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [
    {
      "type": "bridge", "isDefaultGateway": true, "ipMasq": %t, "hairpinMode": true,
      "ipam": {"type": "host-local", "ranges": [[{"subnet": "%s"}]]}
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`, n.ipMasq, strings.Join(n.podRanges, `"}], [{"subnet": "`))
}

// protectKernelDefaults makes kubelet check the machine-wide sysctls and never
// write them. The rest lets it run inside another machine's limits.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
protectKernelDefaults: true
containerRuntimeEndpoint: unix://` + harness.ContainerdSocket + `
staticPodPath: /etc/kubernetes/manifests
fileCheckFrequency: 2s
clusterDNS: [` + clusterDNS + `]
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

func (n *kubeNode) startKubelet(addresses string) {
	GinkgoHelper()
	// Private files stand in for the sysctls whose values kubelet demands.
	for sysctl, value := range map[string]string{
		"kernel/panic": "10", "kernel/panic_on_oops": "1", "vm/overcommit_memory": "1", "vm/panic_on_oom": "0",
	} {
		n.Sh(`stand_in=$(mktemp -p /run); echo "$2" >"$stand_in"; mount --bind "$stand_in" "/proc/sys/$1"`, sysctl, value)
	}
	n.Run("mkdir", "/etc/kubernetes/manifests")
	n.WriteFile("/etc/kubernetes/kubelet.yaml", kubeletConfig)
	n.Start("kubelet", "kubelet", "--config=/etc/kubernetes/kubelet.yaml", "--kubeconfig="+kubeconfig, "--node-ip="+addresses)
	n.serveLogs()
}

// serveLogs stands in for kubelet's server, which is off here, so that Helm can show a hook's log.
func (n *kubeNode) serveLogs() {
	GinkgoHelper()
	routes := http.NewServeMux()
	routes.HandleFunc("/containerLogs/{namespace}/{pod}/{container}", func(w http.ResponseWriter, r *http.Request) {
		const script = `cut -d ' ' -f 4- "$(ls -t /var/log/pods/"$1_$2"_*/"$3"/0.log | head -n 1)"`
		log, err := n.Try("sh", "-c", script, "sh", r.PathValue("namespace"), r.PathValue("pod"), r.PathValue("container"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusNotFound)
			return
		}
		_, _ = fmt.Fprintln(w, log) // the client tells of a log that did not come
	})
	server := &httptest.Server{Listener: n.Listen("10250"), Config: &http.Server{Handler: routes, ReadHeaderTimeout: time.Minute}}
	server.StartTLS()
	DeferCleanup(server.Close)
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
// Without the dashes, kubectl would take YAML that starts with a brace for JSON.
func (c *kubeCluster) apply(manifest string) {
	GinkgoHelper()
	Eventually(func() error {
		_, err := c.nodes[0].TryInput("---\n"+manifest, "kubectl", "--kubeconfig="+kubeconfig, "apply", "--validate=false", "-f", "-")
		return err
	}, "1m", "1s").Should(Succeed())
}
