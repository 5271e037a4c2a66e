//go:build e2e

package e2e_test

import (
	"bufio"
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const (
	netavarkLink = "/usr/local/libexec/podman/netavark"
	realNetavark = "/usr/local/libexec/ip-masq/real-netavark"

	// usualHelpers is the search path of a distribution's build.
	usualHelpers = `helper_binaries_dir = ["/usr/local/libexec/podman", "/usr/local/lib/podman", "/usr/libexec/podman", "/usr/lib/podman"]`
	// ownHelpers leaves netavark to the folder that is built into this podman.
	ownHelpers = `helper_binaries_dir = ["/usr/libexec/dns", {append = true}]`

	// A throwaway host has no systemd, and may not raise limits.
	podman5Config = `
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
conmon_path = ["%s/bin/conmon"]
env = ["PODMAN_IGNORE_CGROUPSV1_WARNING=1"]
%s
[network]
network_backend = "netavark"
network_config_dir = "/var/lib/containers/networks"
firewall_driver = %q
`
)

// podmanHost has podman 5 and the network "front", 10.89.1.0/24. It also holds 192.0.2.20 to .23.
type podmanHost struct {
	*harness.Host
	outside *harness.Outside
	// settings is the folder that this build reads in place of /etc/containers.
	settings string
}

func newPodmanHost(firewall, helpers string) podmanHost {
	GinkgoHelper()
	prefix, err := filepath.EvalSymlinks(harness.ProjectPath(".cache/podman5"))
	Expect(err).NotTo(HaveOccurred())
	outside := harness.NewOutside()
	h := podmanHost{outside.NewHost("podman5"), outside, prefix + "/etc/containers"}
	outside.Route("10.88.0.0/15", h.Host)
	h.InstallPlugin()
	h.Sh(`cp -r "$2" /var/lib/podman-settings
		mount --bind /var/lib/podman-settings "$2"
		rm -rf /usr/libexec/podman/netavark /usr/lib/podman /usr/local/libexec/podman
		mkdir -p /usr/lib/podman /usr/libexec/dns
		ln -s "$1/lib/podman/netavark" "$1/bin/aardvark-dns" /usr/lib/podman/
		ln -s "$1/bin/aardvark-dns" /usr/libexec/dns/
		ln -s "$1/bin/podman" /usr/local/bin/
		for n in 20 21 22 23; do ip address add 192.0.2.$n/24 dev "$3"; done`, prefix, h.settings, harness.Uplink)
	h.WriteFile(h.settings+"/containers.conf", fmt.Sprintf(podman5Config, prefix, helpers, firewall))
	h.Run("podman", "load", "--input", h.ImageArchive())
	h.Run("podman", "network", "create", "--subnet=10.89.1.0/24", "front")
	return h
}

func (h podmanHost) install(policy string) string {
	GinkgoHelper()
	h.WriteFile(defaultPolicyFile, policy)
	return h.Run("ip-masq", "install", "--podman")
}

// run starts a container that answers on port 80 with its name.
func (h podmanHost) run(name string, flags ...string) workload {
	GinkgoHelper()
	_, err := h.tryRun(name, flags...)
	Expect(err).NotTo(HaveOccurred())
	return workload{&h.Machine, []string{"podman", "exec", name}}
}

func (h podmanHost) tryRun(name string, flags ...string) (string, error) {
	argv := append([]string{"podman", "run", "--detach", "--pull=never", "--stop-timeout=0", "--name=" + name}, flags...)
	return h.Try(append(argv, harness.Image, "nc", "-ll", "-p", "80", "-e", "echo", name)...)
}

func (h podmanHost) inspect(name, field string) string {
	GinkgoHelper()
	return h.Run("podman", "container", "inspect", "--format={{."+field+"}}", name)
}

// faults returns the report of a doctor that must fail.
func (h podmanHost) faults() string {
	GinkgoHelper()
	report, err := h.Try("ip-masq", "doctor")
	Expect(err).To(MatchError(ContainSubstring("exit status 1")))
	return report
}

func (h podmanHost) removeAll() {
	GinkgoHelper()
	h.Run("podman", "pod", "rm", "--all", "--force", "--time=0")
	h.Run("podman", "rm", "--all", "--force", "--time=0")
}

// connect opens one connection from a container, and returns what asks over it for the source that the far end sees.
func (h podmanHost) connect(name, listener string) (seenAs func() (string, error)) {
	GinkgoHelper()
	ctx, cancel := context.WithCancel(context.Background())
	cmd := h.Command(ctx, "nsenter", "--net="+h.inspect(name, "NetworkSettings.SandboxKey"), "socat", "-T", "100", "-", "TCP:"+listener+":"+harness.StreamPort)
	questions, err := cmd.StdinPipe()
	Expect(err).NotTo(HaveOccurred())
	stdout, err := cmd.StdoutPipe()
	Expect(err).NotTo(HaveOccurred())
	Expect(cmd.Start()).To(Succeed())
	DeferCleanup(func() {
		_ = questions.Close()
		cancel()
		_ = cmd.Wait() // it was killed
	})
	answers := bufio.NewReader(stdout)
	return func() (string, error) {
		if _, err := fmt.Fprintln(questions); err != nil {
			return "", err
		}
		line, err := answers.ReadString('\n')
		return strings.TrimSpace(line), err
	}
}

// noteSenders has the outside note the source of each packet that fits an nft match.
func (h podmanHost) noteSenders(match string) (senders func() []string) {
	GinkgoHelper()
	h.outside.Run("nft", "table ip witness { set seen { type ipv4_addr; flags dynamic; }; "+
		"chain in { type filter hook prerouting priority 0; "+match+" add @seen { ip saddr }; }; }")
	return func() []string {
		return regexp.MustCompile(`\d+(\.\d+){3}`).FindAllString(h.outside.Run("nft", "list", "set", "ip", "witness", "seen"), -1)
	}
}
