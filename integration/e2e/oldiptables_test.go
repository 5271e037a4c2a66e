//go:build e2e

package e2e_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
	"ip-masq/integration/e2e/oldiptables"
	"ip-masq/integration/lab"
)

func installShim(settings oldiptables.Settings) oldiptables.Folder {
	GinkgoHelper()
	folder := oldiptables.Folder(GinkgoT().TempDir())
	Expect(folder.Install(harness.ProjectPath("bin/old-iptables"), settings)).To(Succeed())
	return folder
}

// Serial, because the nested suite takes all the cores.
var _ = Describe("old iptables", Label("old-iptables"), Serial, func() {
	for _, release := range oldiptables.Releases {
		It(fmt.Sprintf("%s passes the integration suite beside a rival writer", release), func(ctx SpecContext) {
			shim := installShim(oldiptables.Settings{Release: release, OnlyFor: "ip-masq"})
			filter := "iptables-legacy && !real-iptables && !no-rival && !slow"
			if release != "1.6.2" {
				filter += " && !random-fully"
			}
			suites, err := filepath.Glob(harness.ProjectPath("bin/specs") + "/*.test")
			Expect(err).NotTo(HaveOccurred())
			args := append([]string{"--procs=6", "--no-color", "--label-filter=" + filter}, suites...)
			suite := exec.CommandContext(ctx, harness.ProjectPath(".cache/bin/ginkgo"), args...)
			suite.Env = append(os.Environ(), lab.ShimVariable+"="+string(shim))
			// An interrupt lets Ginkgo clean up.
			suite.Cancel = func() error { return suite.Process.Signal(os.Interrupt) }
			out, err := suite.CombinedOutput()
			Expect(err).NotTo(HaveOccurred(), "%s", out)

			calls, err := shim.Journal()
			Expect(err).NotTo(HaveOccurred())
			var restores, rivalWrites int
			for _, call := range calls {
				// Only `restore --version` tells RHEL's 1.4.21 from the original,
				// and with no input it can neither hang nor change anything.
				if call.Idle && release == "1.4.21" {
					continue
				}
				Expect(call.Complaint).To(BeEmpty(), "%+v", call)
				switch {
				case call.Program == oldiptables.RivalName:
					rivalWrites++
				case call.IsRestore() && release.RestoreLocks():
					restores++
					Expect(call.Args).To(ContainElement(MatchRegexp(`^(-w|--wait)`)))
				case call.IsRestore():
					restores++
					Expect(call.Held).To(Equal(oldiptables.BothLocks), "%+v", call)
				}
			}
			Expect(restores).NotTo(BeZero())
			Expect(rivalWrites).NotTo(BeZero())
			summary := bytes.Join(regexp.MustCompile(`Ran \d+ of .*\n`).FindAll(out, -1), nil)
			AddReportEntry(string(release), fmt.Sprintf("%d restores, %d writes by the rival\n%s", restores, rivalWrites, summary))
		})
	}
})

var _ = Describe("a host where every program meets old iptables", Label("old-iptables"), func() {
	for _, release := range oldiptables.Releases {
		It(fmt.Sprintf("runs Nomad's conflist through the wrapper on %s", release), func() {
			outside := harness.NewOutside()
			host := outside.NewHost("old")
			outside.Route(nomadSubnet, host)
			host.Sh(`ln -sf "$1"/ip*tables* /usr/local/sbin/`, string(installShim(oldiptables.Settings{Release: release})))
			host.WriteFile(defaultPolicyFile, exemptIntranet+"backend: iptables")
			host.Run(harness.ProjectPath("bin/ip-masq"), "install", "--nomad")
			nomad := newBareRuntime(&host.Machine, parseConflist(nomadBridgeConflist), "/opt/cni/ip-masq", "/opt/cni/bin")

			web := nomad.run("web", 8080)
			web.expectExempting("172.26.64.2")
			Expect(outside.Fetch(host.Addr, "8080")).To(Equal("web"))
			Expect(web.check()).To(Succeed())
			Expect(backendsInUse(&host.Machine)).To(ConsistOf("iptables-legacy"))
			Expect(web.del()).To(Succeed())

			if release != "1.6.2" {
				host.WriteFile(defaultPolicyFile, "{backend: iptables, randomFully: true}")
				Expect(nomad.create("random").add()).To(MatchError(MatchRegexp(`"msg".*randomFully`)))
			}
			expectNothingOfOurs(&host.Machine)
		})
	}
})

var _ = Describe("the old iptables shim", Label("old-iptables", "shim"), Ordered, ContinueOnFailure, func() {
	var host *harness.Host
	BeforeAll(func() { host = harness.NewOutside().NewHost("old") })

	// sh returns the exit status of a script, and what it printed.
	sh := func(shim oldiptables.Folder, script string) string {
		GinkgoHelper()
		return host.Sh(`PATH=$1:$PATH; status=0; out=$(sh -c "$2" 2>&1) || status=$?; echo "$status $out"`, string(shim), script)
	}
	const (
		table       = `printf '*nat\nCOMMIT\n' | `
		masquerade  = "-t nat -A POSTROUTING -j MASQUERADE --random-fully"
		underFlock  = `flock /run/xtables.lock `
		underSocket = `socat ABSTRACT-LISTEN:xtables /dev/null & until grep -q @xtables /proc/net/unix; do :; done; trap 'kill $!; wait' EXIT; `
		fine, busy  = `^0$`, `^4 Another app is currently holding`
	)

	DescribeTable("answers as each release does",
		func(script string, answers ...string) {
			for i, release := range oldiptables.Releases {
				// The last answer holds for the releases that follow.
				want := answers[min(i, len(answers)-1)]
				Expect(sh(installShim(oldiptables.Settings{Release: release}), script)).To(MatchRegexp(want), "%s", release)
			}
		},
		Entry("version", "iptables --version", `^0 iptables v1.4.21$`, `v1.6.0$`, `v1.6.1$`, `v1.6.2$`),
		Entry("the socket lock", underSocket+"iptables -t nat -F", busy, fine),
		Entry("the file lock", underFlock+"timeout 0.5 iptables -t nat -F", fine, busy, `^124`, busy),
		Entry("-w", "iptables -w -t nat -F", fine),
		Entry("-w 5", "iptables -w 5 -t nat -F", "^2 Bad argument `5'", fine),
		Entry("restore's lock", underSocket+table+underFlock+"iptables-restore", fine, fine, fine, busy),
		Entry("restore --wait", table+"iptables-restore --wait", `^0 .*unrecognized`, `^0 .*unrecognized`, `^0 .*unrecognized`, fine),
		Entry("restore -w 5", table+"iptables-restore -w 5", `^1 `, `^1 `, `^1 `, fine),
		Entry("restore --version", "sleep 1 | timeout 0.8 iptables-restore --version", `^124`, `^124`, `^124`, `^0 iptables-restore v1.6.2$`),
		Entry("--random-fully", "iptables "+masquerade, `^2 .*unknown option`, `^2 .*unknown option`, `^2 .*unknown option`, fine),
		Entry("--random-fully in a restore", `printf '*nat\n`+strings.TrimPrefix(masquerade, "-t nat ")+`\nCOMMIT\n' | iptables-restore`,
			`^2 .*unknown option`, `^2 .*unknown option`, `^2 .*unknown option`, fine),
	)

	It("records only the locks that the caller itself holds", func() {
		shim := installShim(oldiptables.Settings{Release: "1.6.1"})
		Expect(sh(shim, underSocket+table+"iptables-restore; "+table+underFlock+"iptables-restore")).To(MatchRegexp(fine))
		Expect(shim.Journal()).To(HaveExactElements(
			HaveField("Held", oldiptables.Locks{}),
			HaveField("Held", oldiptables.Locks{File: true})))
	})

	It("has a rival that undoes unlocked restores, and no others", func() {
		shim := installShim(oldiptables.Settings{Release: "1.6.1"})
		rival := host.Start("rival", string(shim)+"/"+oldiptables.RivalName)
		defer rival.Stop()
		kept := func(prefix string) int {
			sh(shim, `iptables -w -t nat -F; for i in $(seq 60); do
				printf '*nat\n-A OUTPUT -j RETURN\nCOMMIT\n' | `+prefix+`iptables-restore --noflush || :; done`)
			rules := strings.Split(sh(shim, "iptables -w -t nat -S OUTPUT"), "\n")
			return len(slices.DeleteFunc(rules, func(rule string) bool { return rule != "-A OUTPUT -j RETURN" }))
		}
		Expect(kept(underFlock)).To(Equal(60))
		Eventually(kept).WithArguments("").Should(BeNumerically("<", 60))
	})
})
