//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const nomadSubnet = "172.26.64.0/20"

// No agent may ask anyone anything: by default it probes an update server and
// Consul, and a client also Vault and the metadata addresses of four clouds.
const nomadCommonConfig = `
disable_update_check = true
bind_addr = "127.0.0.1"
advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}
`

// The server is a process of its own, because a client that starts with it may
// register too early, and then waits up to half a minute.
const nomadServerConfig = nomadCommonConfig + `
data_dir = "/var/lib/nomad/server"
ports { http = 4656 }
server {
  enabled          = true
  bootstrap_expect = 1
}
`

const nomadClientConfig = nomadCommonConfig + `
data_dir = "/var/lib/nomad/client"
plugin "raw_exec" {
  config { enabled = true }
}
client {
  enabled = true
  servers = ["127.0.0.1:4647"]
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "raw_exec"
  }
  network_interface        = "` + harness.Uplink + `"
  preferred_address_family = "ipv4"
  cpu_total_compute        = 4000
  gc_disk_usage_threshold  = 100
  cni_config_dir           = "/opt/cni/config"
  %s
}
`

// The task answers on its port with the job's name. A fault must show, so
// nothing is restarted or rescheduled.
const nomadJobSpec = `
job %[1]q {
  group "main" {
    network {
      mode = %[2]q
      port "http" {
        static = %[3]d
        to     = 80
      }
      %[4]s
    }
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    update { max_parallel = 0 }
    task "server" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-c", %[5]q, %[1]q]
      }
      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
`

// nomadNode is a host with a server and a client agent.
type nomadNode struct {
	*harness.Host

	outside *harness.Outside
	agent   *harness.Daemon
	// cniPath is the cni_path line of the agent's next start.
	cniPath string
}

const stockCNIPath = `cni_path = "/opt/cni/bin"`

func newNomadNode() *nomadNode {
	GinkgoHelper()
	harness.ProjectPath(".cache/conda/bin/nomad")
	outside := harness.NewOutside()
	n := &nomadNode{Host: outside.NewHost("nomad"), outside: outside, cniPath: stockCNIPath}
	outside.Route(nomadSubnet, n)
	return n
}

func (n *nomadNode) installWrapper() {
	GinkgoHelper()
	advice := n.Run(harness.ProjectPath("bin/ip-masq"), "install", "--nomad")
	n.cniPath = regexp.MustCompile(`cni_path = ".*"`).FindString(advice)
	Expect(n.cniPath).To(Equal(`cni_path = "/opt/cni/ip-masq:/opt/cni/bin"`))
}

func (n *nomadNode) start() {
	GinkgoHelper()
	n.WriteFile("/etc/nomad/server.hcl", nomadServerConfig)
	n.Start("nomad-server", "nomad", "agent", "-config", "/etc/nomad/server.hcl")
	Eventually(func() (string, error) {
		return n.Try("nomad", "operator", "root", "keyring", "list", "-address=http://127.0.0.1:4656")
	}).Should(ContainSubstring("active"))
	n.startAgent()
}

func (n *nomadNode) startAgent(flags ...string) {
	GinkgoHelper()
	n.WriteFile("/etc/nomad/client.hcl", fmt.Sprintf(nomadClientConfig, n.cniPath))
	n.agent = n.Start("nomad-client", append([]string{"nomad", "agent", "-config", "/etc/nomad/client.hcl"}, flags...)...)
	Eventually(func() (string, error) {
		return n.Try("nomad", "node", "status", "-self", "-t", "{{.Status}}")
	}).Should(Equal("ready"))
}

// restartAgent restarts the agent, which sends CHECK for each allocation, and
// expects the given ones to go on with the same processes.
func (n *nomadNode) restartAgent(survivors ...allocation) {
	GinkgoHelper()
	n.agent.Stop()
	logged := len(n.agent.Log())
	// Only this level tells when an allocation's network has been checked.
	n.startAgent("-log-level=TRACE")
	for _, a := range survivors {
		Eventually(func() bool { return strings.Contains(n.agent.Log()[logged:], "finished pre-run hooks: alloc_id="+a.id) }).
			Should(BeTrue(), "the agent checks the network of %s", a.name)
		Expect(regexp.MustCompile(`.*\[ERROR\].*alloc_runner.*`).FindAllString(n.agent.Log()[logged:], -1)).To(BeEmpty())
		Eventually(func() (string, error) {
			return n.Try("nomad", "alloc", "exec", "-i=false", "-t=false", a.id, "readlink", "/proc/self/ns/net")
		}).Should(Equal(a.netns))
		Expect(n.Run("ip", "netns", "pids", a.id)).To(ContainSubstring(a.pid))
		a.expectReachable()
	}
}

type nomadJob struct {
	name, mode string
	port       int
	// network holds more lines for the network block.
	network string
}

type allocation struct {
	workload
	nomadJob

	node           *nomadNode
	id, netns, pid string
}

func (n *nomadNode) run(job nomadJob) allocation {
	GinkgoHelper()
	n.submit(job)
	return n.await(job)
}

func (n *nomadNode) submit(job nomadJob) {
	GinkgoHelper()
	_, err := n.TryInput(fmt.Sprintf(nomadJobSpec, job.name, job.mode, job.port, job.network, nameServer), "nomad", "job", "run", "-detach", "-")
	Expect(err).NotTo(HaveOccurred())
}

// await returns a job's one allocation, once its task listens.
func (n *nomadNode) await(job nomadJob) allocation {
	GinkgoHelper()
	var allocs []struct{ ID, ClientStatus string }
	Eventually(func(g Gomega) {
		g.Expect(json.Unmarshal([]byte(n.Run("nomad", "job", "allocs", "-json", job.name)), &allocs)).To(Succeed())
		g.Expect(allocs).To(HaveExactElements(HaveField("ClientStatus", Not(Equal("pending")))))
	}).Should(Succeed())
	id := allocs[0].ID
	if allocs[0].ClientStatus != "running" {
		Fail(n.Run("nomad", "alloc", "status", id))
	}

	a := allocation{workload: workload{&n.Machine, []string{"ip", "netns", "exec", id}}, nomadJob: job, node: n, id: id}
	// After a reboot the server says "running" before the namespace is back.
	Eventually(func() (string, error) { return n.Try("ip", "netns", "exec", id, "ss", "-Hlntu") }).
		Should(And(ContainSubstring("tcp"), ContainSubstring("udp")), "the task of %s listens", job.name)
	a.netns = n.Run("ip", "netns", "exec", id, "readlink", "/proc/self/ns/net")
	a.pid = n.Sh(`ip netns exec "$1" ss -Hltnp | sed -n 's/.*pid=\([0-9]*\).*/\1/p'`, id)
	return a
}

func (a allocation) fetch() (string, error) {
	return a.node.outside.Fetch(a.node.Addr, strconv.Itoa(a.port))
}

func (a allocation) expectReachable() {
	GinkgoHelper()
	expectAnswerer(a.node.outside, a.machine, a.port, a.name)
}

func (a allocation) address() string {
	GinkgoHelper()
	return a.node.Sh(`ip -n "$1" -4 -o address show eth0 | sed 's|.* inet \([^/]*\)/.*|\1|'`, a.id)
}

// stop returns once the agent has sent DEL and removed the network namespace.
func (a allocation) stop() {
	GinkgoHelper()
	a.node.Run("nomad", "job", "stop", "-detach", "-purge", a.name)
	Eventually(func() string { return a.node.Run("ip", "netns", "list") }).ShouldNot(ContainSubstring(a.id))
}
