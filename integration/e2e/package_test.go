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

	// A throwaway host runs no systemd. So a stand-in keeps the service's state in a
	// file, and leaves all that is about unit files to the real systemctl.
	const standIn = `#!/bin/sh
for word; do case $word in
	daemon-reload) exit ;;
	start | restart) exec echo started >>/run/service ;;
	try-restart) [ ! -e /run/service ] || echo started >>/run/service; exit ;;
	stop) exec rm -f /run/service ;;
	is-active) exec test -e /run/service ;;
esac; done
exec /usr/bin/real-systemctl --root=/ "$@"
`
	pretendSystemd := func() {
		GinkgoHelper()
		host.Sh(`mkdir -p /run/systemd/system; rm -f /usr/sbin/policy-rc.d; mv /usr/bin/systemctl /usr/bin/real-systemctl`)
		host.WriteFile("/usr/bin/systemctl", standIn)
		host.Run("chmod", "+x", "/usr/bin/systemctl")
	}
	service := func() string {
		GinkgoHelper()
		return host.Sh(`[ -L /etc/systemd/system/multi-user.target.wants/ip-masq.service ] && state=enabled || state=disabled
			echo "$state, starts: $(cat /run/service 2>/dev/null | wc -l)"`)
	}
	disable := func() { host.Sh(`systemctl disable ip-masq.service; systemctl stop ip-masq.service`) }

	type packageFormat struct {
		install, remove func()
		// makeOld takes away what no release before 0.3.0 had, and forbid keeps the service from starting.
		makeOld, forbid string
	}
	deb := packageFormat{
		install: installPackage,
		remove:  func() { host.Run("dpkg", "--no-triggers", "--purge", "ip-masq") },
		makeOld: `find /var/lib/systemd -name 'ip-masq.service*' -delete`,
		forbid:  `printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d`,
	}
	rpm := packageFormat{
		install: func() {
			// Fedora and its kin disable whatever no preset names.
			host.WriteFile("/usr/lib/systemd/system-preset/99-default-disable.preset", "disable *\n")
			host.Sh(`rpm --dbpath /var/lib/rpm --reinstall --nodeps "$1"/*.$(uname -m).rpm`, harness.ProjectPath("bin/dist"))
		},
		remove:  func() { host.Run("rpm", "--dbpath", "/var/lib/rpm", "--erase", "ip-masq") },
		makeOld: `rm /usr/lib/systemd/system-preset/90-ip-masq.preset`,
		forbid:  `mkdir -p /etc/systemd/system-preset; echo 'disable ip-masq.service' >/etc/systemd/system-preset/10-site.preset`,
	}

	DescribeTableSubtree("the package", func(format packageFormat) {
		BeforeEach(pretendSystemd)

		It("enables and starts the service, replaces the installed copies at an upgrade, and stops it at a removal", func() {
			format.install()
			Expect(service()).To(Equal("enabled, starts: 1"))
			host.Run("/usr/bin/ip-masq", "install")
			host.Run("/usr/bin/ip-masq", "install", "--nomad")
			joined := host.Run("cat", conflist)
			host.Sh(`echo older | tee -a /opt/cni/bin/ip-masq >>/opt/cni/ip-masq/ip-masq`)

			format.install()
			host.Run("cmp", "/usr/bin/ip-masq", "/opt/cni/bin/ip-masq")
			host.Run("cmp", "/usr/bin/ip-masq", "/opt/cni/ip-masq/bridge")
			Expect(host.Run("cat", conflist)).To(Equal(joined))
			Expect(service()).To(Equal("enabled, starts: 2"))

			format.remove()
			Expect(service()).To(Equal("disabled, starts: 0"))
			host.Run("/opt/cni/bin/ip-masq", "version")
		})

		It("respects a disabled service, but enables one that an earlier release never did", func() {
			format.install()
			disable()
			format.install()
			Expect(service()).To(Equal("disabled, starts: 0"))

			host.Sh(format.makeOld)
			format.install()
			Expect(service()).To(Equal("enabled, starts: 1"))
		})

		It("starts nothing against the site's policy", func() {
			host.Sh(format.forbid)
			format.install()
			Expect(service()).To(HaveSuffix("starts: 0"))
		})
	}, Entry("as a .deb", deb), Entry("as an .rpm", rpm))

	It("the unit's capabilities let it read another user's private policy file, and enter containers' networks", func() {
		installPackage()
		Expect(host.Sh(`systemd-analyze verify --man=no --recursive-errors=no /usr/lib/systemd/system/ip-masq.service 2>&1`)).NotTo(ContainSubstring("ip-masq"))
		const asTheUnit = `granted=$(sed -n 's/^CapabilityBoundingSet=//p' /usr/lib/systemd/system/ip-masq.service | sed 's/ *CAP_/,+/g' | tr A-Z a-z)
			setpriv --bounding-set "-all$granted" "$@"`
		host.WriteFile(defaultPolicyFile, exemptIntranet)
		host.Sh(`chown -R 1234 /etc/cni/ip-masq.d; chmod -R go= /etc/cni/ip-masq.d`)
		Expect(host.Sh(asTheUnit, "/usr/bin/ip-masq", "validate")).To(ContainSubstring("1 range kept"))

		host.Sh(`ip netns add web; ip -n web link set lo up`)
		host.Start("web", "ip", "netns", "exec", "web", "setpriv", "--reuid=1234", "sleep", "600")
		Eventually(host.Sh).WithArguments(`for pid in $(ip netns pids web); do cat /proc/$pid/comm; done`).Should(Equal("sleep"))
		for _, namespace := range []string{"/run/netns/web", "/proc/" + host.Run("ip", "netns", "pids", "web") + "/ns/net"} {
			host.Sh(asTheUnit, "nsenter", "--net="+namespace, "socat", "-u", "EXEC:echo", "IP4-SENDTO:127.0.0.1:253")
		}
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
