//go:build e2e

package e2e_test

import (
	"os/exec"
	"path/filepath"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

var _ = Describe("outside the checkout", Label("package"), func() {
	const (
		conflist = "/etc/cni/net.d/10-apps.conflist"
		stock    = `{"cniVersion": "1.0.0", "name": "apps", "plugins": [
  {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.90.0.0/24"}}
]}`
	)
	var host *harness.Host

	BeforeEach(func() {
		outside := harness.NewOutside()
		host = outside.NewHost("fresh")
		outside.Route("10.90.0.0/24", host)
		host.WriteFile(conflist, stock)
		host.StartContainerd("default")
	})

	installAndRun := func(tool string) {
		GinkgoHelper()
		host.WriteFile("/etc/cni/ip-masq.d/site.yaml", "nonMasqueradeCIDRs: [10.240.0.0/16]\n")
		host.Run(tool, "install")
		// ctr adds the network while the command is already starting.
		const script = `until ip route | grep -q default; do sleep 0.1; done; sleep 1
			for server; do nc $server ` + harness.SourcePort + ` -e sh -c 'cat >&2'; done 2>&1`
		Expect(host.Run("ctr", "run", "--rm", "--cni", harness.Image, "job", "sh", "-c", script, "sh", harness.Intranet, harness.Internet)).
			To(Equal("10.90.0.2\n" + host.Addr))

		host.Run(tool, "uninstall")
		Expect(host.Run("cat", conflist)).To(Equal(stock))
		Expect(host.Run("ls", "/opt/cni/bin")).NotTo(ContainSubstring("ip-masq"))
	}

	installPackage := func() {
		GinkgoHelper()
		// Slim images tell dpkg to drop man pages.
		host.Sh(`dpkg --path-include='*' --no-triggers --install "$1"/*_$(dpkg --print-architecture).deb`, harness.ProjectPath("bin/dist"))
	}

	It("an upgrade of the .deb replaces the installed copies and restarts the service, and a removal stops it", func() {
		installPackage()
		host.Run("/usr/bin/ip-masq", "install")
		host.Run("/usr/bin/ip-masq", "install", "--nomad")
		joined := host.Run("cat", conflist)
		// A throwaway host has no systemd, so a stand-in notes what it is asked.
		host.Sh(`echo older | tee -a /opt/cni/bin/ip-masq >>/opt/cni/ip-masq/ip-masq
			mkdir -p /run/systemd/system; rm -f /usr/bin/systemctl
			printf '#!/bin/sh\necho "$@" >>/run/systemctl.log\n' >/usr/bin/systemctl; chmod +x /usr/bin/systemctl`)

		installPackage()
		host.Run("cmp", "/usr/bin/ip-masq", "/opt/cni/bin/ip-masq")
		host.Run("cmp", "/usr/bin/ip-masq", "/opt/cni/ip-masq/bridge")
		Expect(host.Run("cat", conflist)).To(Equal(joined))
		Expect(host.Run("cat", "/run/systemctl.log")).To(Equal("daemon-reload\ntry-restart ip-masq.service"))

		host.Run("dpkg", "--no-triggers", "--remove", "ip-masq")
		Expect(host.Run("cat", "/run/systemctl.log")).To(HaveSuffix("\ndisable --now ip-masq.service"))
		host.Run("/opt/cni/bin/ip-masq", "version")
	})

	It("the unit's capabilities let it read another user's private policy file", func() {
		installPackage()
		host.WriteFile(defaultPolicyFile, exemptIntranet)
		host.Sh(`chown -R 1234 /etc/cni/ip-masq.d; chmod -R go= /etc/cni/ip-masq.d`)
		Expect(host.Sh(`granted=$(sed -n 's/^CapabilityBoundingSet=//p' /usr/lib/systemd/system/ip-masq.service | sed 's/ *CAP_/,+/g' | tr A-Z a-z)
			setpriv --bounding-set "-all$granted" /usr/bin/ip-masq validate`)).To(ContainSubstring("1 range kept"))
	})

	It("the .deb runs the main job", func() {
		installPackage()
		Expect(host.Run("zcat", "/usr/share/man/man8/ip-masq-install.8.gz")).To(ContainSubstring("conflist"))
		host.Run("bash", "-n", "/usr/share/bash-completion/completions/ip-masq")
		host.Sh(`$(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/ip-masq.service) --help`)
		installAndRun("/usr/bin/ip-masq")
	})

	It("a clone of the repository runs the main job", func() {
		clone := filepath.Join(GinkgoT().TempDir(), "ip-masq")
		for _, argv := range [][]string{
			{"git", "clone", "--quiet", "file://" + harness.ProjectPath("."), clone},
			{"make", "-C", clone, "build"},
			{"env", "CGO_ENABLED=0", "go", "build", "-C", clone, "-buildvcs=auto", "-trimpath", "-o", "bin/plain", "./plugins/ip-masq"},
		} {
			output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput()
			Expect(err).NotTo(HaveOccurred(), "%s", output)
		}
		commit, err := exec.Command("git", "-C", clone, "rev-parse", "HEAD").Output()
		Expect(err).NotTo(HaveOccurred())
		Expect(host.Run(filepath.Join(clone, "bin/plain"), "version")).To(HaveSuffix("+" + string(commit[:12])))
		installAndRun(filepath.Join(clone, "bin/ip-masq"))
	})
})
