//go:build e2e

package e2e_test

import (
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// A throwaway host has no systemd, may not raise limits, and has an overlay on /var.
const dockerConfig = `{
	"data-root": "/var/lib/containers/docker", "dns": ["192.0.2.1"], "shutdown-timeout": 1,
	"exec-opts": ["native.cgroupdriver=cgroupfs"], "oom-score-adjust": 0,
	"default-ulimits": {"nofile": {"Name": "nofile", "Hard": 1024, "Soft": 1024}}
}`

// dockerHost runs Debian's Docker. The outside has a route to each of its networks.
type dockerHost struct {
	engineHost
	dockerd, watcher *harness.Daemon
}

// newDockerHost takes a script that runs before dockerd does.
func newDockerHost(preparation string) *dockerHost {
	GinkgoHelper()
	h := &dockerHost{engineHost: newEngineHost("docker")}
	h.outside.Route("172.16.0.0/12", h.Host)
	h.Sh(`ln -sf "$1"/usr/bin/* "$1"/usr/sbin/* /usr/local/bin/; rm -rf /etc/docker; `+preparation, harness.ProjectPath(".cache/docker"))
	h.WriteFile("/etc/docker/daemon.json", dockerConfig)
	h.startDockerd()
	h.Run("docker", "load", "--input", h.ImageArchive())
	return h
}

func (h *dockerHost) startDockerd() {
	GinkgoHelper()
	h.dockerd = h.Start("dockerd", "dockerd")
	Eventually(func() (string, error) { return h.Try("docker", "version") }, "2m").Should(ContainSubstring("Server"))
}

// startWatcher returns when systemd would go on to start Docker. The watcher has only the unit's capabilities.
func (h *dockerHost) startWatcher() {
	GinkgoHelper()
	h.Sh(`rm -f /run/notify /run/notified`)
	h.Start("systemd", "socat", "-u", "UNIX-RECVFROM:/run/notify", "CREATE:/run/notified")
	Eventually(h.Try).WithArguments("test", "-S", "/run/notify").Should(BeEmpty())
	_, granted, _ := strings.Cut(harness.ProjectFile("deploy/systemd/ip-masq.service"), "CapabilityBoundingSet=")
	granted, _, _ = strings.Cut(granted, "\n")
	bounds := "-all" + strings.ToLower(strings.NewReplacer("CAP_", ",+", " ", "").Replace(granted))
	h.watcher = h.Start("watcher", "env", "NOTIFY_SOCKET=/run/notify", "setpriv", "--bounding-set", bounds, "ip-masq", "sync", "--watch")
	Eventually(h.Try).WithArguments("cat", "/run/notified").Should(Equal("READY=1"))
}

func (h *dockerHost) install(policy string) {
	GinkgoHelper()
	h.WriteFile(defaultPolicyFile, policy)
	h.startWatcher()
	h.Run("ip-masq", "install", "--docker")
}

// callFirst is a container's command: its first act is to ask a listener for its source, and to log the answer.
// Then it answers on port 80.
func callFirst(listener string) []string {
	const script = `trap 'exit 0' TERM; nc -ll -p 80 -e echo here & nc -w 300 "$0" ` + harness.SourcePort + ` </dev/null & wait`
	return []string{"sh", "-c", script, listener}
}

// run starts a container that calls a listener first.
func (h *dockerHost) run(name, listener string, flags ...string) workload {
	GinkgoHelper()
	h.Run(slices.Concat([]string{"docker", "run", "--detach", "--name=" + name}, flags, []string{harness.Image}, callFirst(listener))...)
	return workload{&h.Machine, []string{"docker", "exec", name}}
}

// expectFirstSeenAs proves the source of the first connection of each of a container's starts.
func (h *dockerHost) expectFirstSeenAs(name string, sources ...string) {
	GinkgoHelper()
	answers := func() []string { return strings.Fields(h.Run("docker", "logs", name)) }
	Eventually(answers, "3m").Should(HaveLen(len(sources)), name)
	Expect(answers()).To(Equal(sources), name)
}

func (h *dockerHost) address(name, network string) string {
	GinkgoHelper()
	return h.Run("docker", "inspect", `--format={{(index .NetworkSettings.Networks "`+network+`").IPAddress}}`, name)
}

// awaitRecords waits until so many attachments are live, and the watcher has let them go.
func (h *dockerHost) awaitRecords(count int) {
	GinkgoHelper()
	Eventually(func() []string {
		return strings.Fields(h.Sh(`ls /var/lib/cni/ip-masq/attachments 2>/dev/null || true`))
	}).Should(HaveLen(count))
	Eventually(h.Try).WithArguments("ip-masq", "doctor").Should(MatchRegexp(`ok +docker`))
}

// countForwarded counts, from now on, what the host is asked to forward from an address.
func (h *dockerHost) countForwarded(addr string) (count func() string) {
	GinkgoHelper()
	h.Run("nft", "table ip tally { chain tally { type filter hook forward priority -300; ip saddr "+addr+" counter; }; }")
	return func() string {
		return h.Sh(`nft list table ip tally | sed -n 's/.*packets \([0-9]*\).*/\1/p'`)
	}
}

func (h *dockerHost) awaitRecordOf(name string) {
	GinkgoHelper()
	Eventually(h.Run).WithArguments("ip-masq", "list").Should(ContainSubstring(name))
}
