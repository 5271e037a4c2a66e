//go:build e2e

package e2e_test

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const podmanConfig = `
[network]
network_backend = "cni"
cni_plugin_dirs = ["/opt/cni/bin"]

# A throwaway host has no systemd, and may not raise limits.
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
`

var _ = Describe("podman 4", Label("podman"), func() {
	var (
		outside *harness.Outside
		host    *harness.Host
		example conflist
	)
	BeforeEach(func() {
		outside = harness.NewOutside()
		host = outside.NewHost("podman")
		host.InstallPlugin()
		outside.Route("10.89.0.0/16", host)
		host.WriteFile("/etc/containers/containers.conf", podmanConfig)
		example = exampleConflist("podman")
	})

	Context("as root", func() {
		var web workload
		BeforeEach(func() {
			host.Run("podman", "load", "--input", host.ImageArchive())
			host.WriteFile("/etc/cni/net.d/masq.conflist", example.text())
			host.Run("podman", "run", "--detach", "--pull=never", "--name=web", "--network=masq", "--publish=8080:80",
				harness.Image, "nc", "-ll", "-p", "80", "-e", "echo", "web")
			web = workload{&host.Machine, []string{"podman", "exec", "web"}}
		})
		AfterEach(func() {
			host.Run("podman", "rm", "--all", "--force", "--time=0")
			expectNothingOfOurs(&host.Machine)
		})

		It("runs the example, through a restart", func() {
			web.expectExempting("10.89.0.2")
			Expect(outside.Fetch(host.Addr, "8080")).To(Equal("web"))

			host.Run("podman", "restart", "--time=0", "web")
			web.expectExempting("10.89.0.3")
			Eventually(outside.Fetch).WithArguments(host.Addr, "8080").Should(Equal("web"))
			expectHealthy(&host.Machine, installedPlugin)
			expectTrace(&host.Machine, "web", harness.Internet, host.Addr)
		})

		It("is put right by `podman network reload` after the firewall is flushed", func() {
			host.Run("nft", "flush", "ruleset")
			Expect(web.seenBy(harness.Internet)).To(Equal("10.89.0.2"))

			host.Run("podman", "network", "reload", "--all")
			web.expectExempting("10.89.0.2")
			Expect(outside.Fetch(host.Addr, "8080")).To(Equal("web"))
		})

		It("gives each of a container's networks its own policy", func() {
			const partnersOther = "10.129.0.1"
			outside.AddAddress(partnersOther)
			second := example.
				with("bridge", `{"bridge": "cni-partner0", "ipam": {"type": "host-local",
					"ranges": [[{"subnet": "10.89.1.0/24"}]], "routes": [{"dst": "10.128.0.0/15"}]}}`).
				with("ip-masq", `{"nonMasqueradeCIDRs": ["10.128.0.0/16"]}`)
			second.Name = "partner"
			host.WriteFile("/etc/cni/net.d/partner.conflist", second.text())
			expectBothPolicies := func() {
				GinkgoHelper()
				web.expectExempting("10.89.0.2")
				Expect(web.seenBy(harness.Partner)).To(Equal("10.89.1.2"))
				Expect(web.seenBy(partnersOther)).To(Equal(host.Addr))
			}

			host.Run("podman", "network", "connect", "partner", "web")
			expectBothPolicies()
			host.Run("podman", "network", "reload", "web")
			expectBothPolicies()
			host.Run("podman", "network", "disconnect", "partner", "web")
			web.expectExempting("10.89.0.2")
		})

		It("takes workloads by name, and requests from $CNI_ARGS", func() {
			host.WriteFile(defaultPolicyFile, `
workloads: [{match: {K8S_POD_NAME: "billing-*"}, nonMasqueradeCIDRs: [10.128.0.0/16]}]
allowRequests: {nonMasqueradeCIDRs: [10.0.0.0/8]}`)
			seenByPartner := func(name, cniArgs string) (string, error) {
				return host.Try("env", "CNI_ARGS="+cniArgs, "podman", "run", "--rm", "--pull=never", "--network=masq",
					"--name="+name, harness.Image, "nc", "-w", "3", harness.Partner, harness.SourcePort)
			}
			Expect(seenByPartner("shop", "")).To(Equal(host.Addr))
			Expect(seenByPartner("billing-1", "")).To(Equal("10.89.0.4"))
			Expect(seenByPartner("shop", "IP_MASQ_NON_MASQUERADE_CIDRS=10.128.0.0/16")).To(Equal("10.89.0.5"))
			_, err := seenByPartner("shop", "IP_MASQ_NON_MASQUERADE_CIDRS=203.0.113.0/24")
			Expect(err).To(MatchError(ContainSubstring("allowRequests")))

			By("reloading, for which podman has not kept the request")
			host.Run("env", "CNI_ARGS=IP_MASQ_NON_MASQUERADE_CIDRS=10.128.0.0/16", "podman", "network", "reload", "web")
			Expect(web.seenBy(harness.Partner)).To(Equal("10.89.0.2"))
			host.Run("podman", "network", "reload", "web")
			Expect(web.seenBy(harness.Partner)).To(Equal(host.Addr))
		})
	})

	It("has two networks with running containers joined by install --all, and restored by uninstall --all", func() {
		tool := harness.ProjectPath("bin/ip-masq")
		host.Run("rm", "/opt/cni/bin/ip-masq")
		host.Sh(`[ ! -d /var/lib/rancher ] || mount -t tmpfs empty /var/lib/rancher`)
		host.Run("podman", "load", "--input", host.ImageArchive())
		host.WriteFile(defaultPolicyFile, exemptIntranet)
		run := func(name, network string) workload {
			host.Run("podman", "run", "--detach", "--pull=never", "--name="+name, "--network="+network, harness.Image)
			return workload{&host.Machine, []string{"podman", "exec", name}}
		}
		host.Run("podman", "network", "create", "--subnet=10.89.1.0/24", "front")
		host.Run("podman", "network", "create", "--subnet=10.89.2.0/24", "back")
		web, db := run("web", "front"), run("db", "back")
		Expect(web.seenBy(harness.Intranet)).To(Equal(host.Addr))
		const checksums = `sha256sum /etc/cni/net.d/*.conflist`
		before := host.Sh(checksums)

		host.Run(tool, "install", "--all")
		web.expectExempting("10.89.1.2")
		db.expectExempting("10.89.2.2")
		cache := run("cache", "back")
		cache.expectExempting("10.89.2.3")
		expectHealthy(&host.Machine, installedPlugin)

		Expect(host.Run(tool, "uninstall", "--all")).To(ContainSubstring("Keeping /opt/cni/bin/ip-masq"))
		Expect(host.Sh(checksums)).To(Equal(before))
		expectNothingOfOurs(&host.Machine)
		for _, w := range []workload{web, db, cache} {
			Expect(w.seenBy(harness.Intranet)).To(Equal(host.Addr))
		}
		host.Run("podman", "rm", "--all", "--force", "--time=0")
		host.Run(tool, "uninstall", "--all")
		Expect(host.Run("ls", "/opt/cni/bin")).NotTo(ContainSubstring("ip-masq"))
	})

	It("runs rootless, where an exempt range can be reached", func() {
		host.Sh(`useradd --create-home --base-dir /var/home tenant
			echo tenant:200000:65536 | tee /etc/subuid >/etc/subgid
			install -d -o tenant /run/tenant
			mknod -m 666 /dev/shm/tun c 10 200
			mount --bind /dev/shm/tun /dev/net/tun`)
		// The kernel lets a user mount proc or sysfs only where one is wholly visible.
		host.Sh(`mkdir -m 700 /run/whole /run/whole/proc /run/whole/sys
			mount -t proc proc /run/whole/proc
			mount -t sysfs -o ro sysfs /run/whole/sys`)
		const conflistFile = "/var/home/tenant/.config/cni/net.d/masq.conflist"
		host.WriteFile(conflistFile, example.text())
		host.WriteFile(defaultPolicyFile, exemptIntranet)
		host.Run("chown", "-R", "tenant", "/var/home/tenant")
		podman := func(args ...string) []string {
			return append([]string{
				"setpriv", "--reuid=tenant", "--regid=tenant", "--init-groups",
				"env", "HOME=/var/home/tenant", "XDG_RUNTIME_DIR=/run/tenant", "podman",
			}, args...)
		}
		host.Run(podman("load", "--input", host.ImageArchive())...)
		host.Run(podman("run", "--detach", "--pull=never", "--name=web", "--network=masq", harness.Image)...)

		web := workload{&host.Machine, podman("exec", "web")}
		Expect(web.seenBy(harness.Internet)).To(Equal(host.Addr))
		Expect(web.seenBy(harness.Intranet)).To(Equal(host.Addr), "slirp4netns opens each connection anew")
		rootlessTables := podman("unshare", "--rootless-netns", "nft", "list", "tables")
		Expect(host.Run(rootlessTables...)).To(ContainSubstring("cni_ip_masq"))
		Expect(backendsInUse(&host.Machine)).To(BeEmpty())

		host.Run(podman("rm", "--force", "--time=0", "web")...)
		Expect(host.Run(rootlessTables...)).NotTo(ContainSubstring("cni_ip_masq"))
	})
})
