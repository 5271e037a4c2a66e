//go:build e2e

package e2e_test

import (
	"bufio"
	"context"
	"fmt"
	"path/filepath"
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

// podmanHost has podman 5 and the network "front", 10.89.1.0/24.
type podmanHost struct {
	engineHost
	// settings is the folder that this build reads in place of /etc/containers.
	settings string
}

func newPodmanHost(firewall, helpers string) podmanHost {
	GinkgoHelper()
	prefix, err := filepath.EvalSymlinks(harness.ProjectPath(".cache/podman5"))
	Expect(err).NotTo(HaveOccurred())
	h := podmanHost{newEngineHost("podman5"), prefix + "/etc/containers"}
	h.outside.Route("10.88.0.0/15", h.Host)
	h.Sh(`cp -r "$2" /var/lib/podman-settings
		mount --bind /var/lib/podman-settings "$2"
		rm -rf /usr/libexec/podman/netavark /usr/lib/podman /usr/local/libexec/podman
		mkdir -p /usr/lib/podman /usr/libexec/dns
		ln -s "$1/lib/podman/netavark" "$1/bin/aardvark-dns" /usr/lib/podman/
		ln -s "$1/bin/aardvark-dns" /usr/libexec/dns/
		ln -s "$1/bin/podman" /usr/local/bin/`, prefix, h.settings)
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

// replaceNetavark has the wrapper run a script, /run/netavark, in place of the real one.
func (h podmanHost) replaceNetavark(script string) {
	GinkgoHelper()
	h.WriteFile("/run/netavark", "#!/bin/sh\n"+script)
	h.Sh(`chmod +x /run/netavark; ln -sf /run/netavark "$1"`, realNetavark)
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
	cmd := h.Command(ctx, "nsenter", "--net="+h.inspect(name, "NetworkSettings.SandboxKey"), "socat", "-T", "300", "-", "TCP:"+listener+":"+harness.StreamPort)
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
