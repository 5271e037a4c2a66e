package kubernetes_test

import (
	"context"
	"io"
	"net"
	"net/http"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("an agent in a fleet", Label(lab.Nftables.Name), func() {
	const address = "127.0.0.1:9641"
	var (
		stock     lab.Network
		site      InstallSite
		configMap string
	)
	BeforeEach(func() {
		stock = NetworkBeforeInstall(`{"ipMasq": true}`)
		site = NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		configMap = site.Dir + "/ip-masq"
		Expect(site.Sh("rm -r " + lab.PolicyDir + "/*; mkdir " + configMap)).To(Succeed())
	})
	start := func(flags ...string) *lab.Process {
		return Must(site.Start(lab.Command{Args: append([]string{
			site.Binary, "agent", "--policy-from", configMap, "--bin-dir", site.BinDir, "--metrics-addr", address, "--check-interval=1s",
		}, flags...)}))
	}
	get := func(path string) (string, error) {
		dial := func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = site.Do(func() error { conn, err = net.Dial(network, address); return err })
			return conn, err
		}
		response, err := (&http.Client{Transport: &http.Transport{DialContext: dial}}).Get("http://" + address + path)
		if err != nil {
			return "", err
		}
		defer func() { _ = response.Body.Close() }()
		body, err := io.ReadAll(response.Body)
		return response.Status + "\n" + string(body), err
	}
	await := func(path, text string) {
		GinkgoHelper()
		Eventually(get).WithArguments(path).Should(ContainSubstring(text))
	}

	It("serves metrics before it can install, and is healthy only afterwards", func() {
		Expect(site.WriteFile(configMap+"/config", "masqueradeCIDRs: [nowhere]")).To(Succeed())
		start()
		await("/metrics", `ip_masq_findings{check="agent",level="fault"} 1`)
		Eventually(get).WithArguments("/healthz").Should(MatchRegexp(`^503 .*\n.*nowhere`))

		Expect(site.WriteFile(configMap+"/config", Exempting)).To(Succeed())
		await("/healthz", "200 OK")
		Expect(get("/metrics")).To(And(
			ContainSubstring(`ip_masq_findings{check="agent",level="fault"} 0`),
			MatchRegexp(`ip_masq_policy_info\{network="pods",revision="\w{32}"\} 1`)))
	})

	It("has a default policy, which never takes the place of a ConfigMap's", func() {
		start("--default-policy", "nonMasqueradeCIDRs: [203.0.113.0/24]")
		await("/healthz", "200 OK")
		web := Must(site.RunContainer("web", site.FirstNetwork()))
		ExpectSources(web, map[string]string{ElsewhereV4: web.V4(), ExemptV4: lab.NodeV4})

		Expect(site.WriteFile(configMap+"/config", Exempting)).To(Succeed())
		Eventually(web.SeenBy).WithArguments(ElsewhereV4).Should(Equal(lab.NodeV4))
		Expect(site.Sh("rm " + configMap + "/config")).To(Succeed())
		await("/metrics", `ip_masq_findings{check="configmap",level="warning"} 1`)
		Expect(site.Tool("sync").Err()).To(Succeed())
		ExpectExempting(web)
	})

	It("uninstalls only when no container would be stranded, and takes the binary once it can", func() {
		stock = NetworkBeforeInstall(`{"ipMasq": false}`)
		Expect(site.WriteFile(site.Conflist, stock.JSON())).To(Succeed())
		Expect(site.WriteFile(configMap+"/config", Exempting)).To(Succeed())
		Expect(site.WriteFile(lab.PolicyDir+"/own.yaml", "sweep: true")).To(Succeed())
		agent := start()
		await("/healthz", "200 OK")
		network := site.FirstNetwork()
		web := Must(site.RunContainer("web", network))
		stopAgent(agent)

		agent = start("--uninstall")
		await("/healthz", "would lose their way out")
		ExpectExempting(web)
		stopAgent(agent)

		start("--uninstall", "--force")
		await("/healthz", "200 OK")
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))
		Expect(site.Rules()).NotTo(ContainSubstring("ip_masq"))
		Expect(site.Run("ls", lab.PolicyDir)).To(MatchRegexp(`^own.yaml\s*$`))
		Expect(site.Installed()).To(BeARegularFile())

		Expect(web.Del(network)).To(Succeed())
		Eventually(site.Installed).ShouldNot(BeAnExistingFile())
		Eventually(site.Run).WithArguments("ls", "/var/lib/cni").ShouldNot(ContainSubstring("ip-masq"))
	})
})

var _ = Describe("a read-only plugin folder", Label(lab.Nftables.Name), func() {
	It("is skipped when another will do, and is an error when none will", func() {
		stock := NetworkBeforeInstall(`{"ipMasq": true}`)
		site := NewInstallSite(lab.Nftables, "10-pods.conflist", stock.JSON())
		// The mounts end with the command, whose namespace they are in.
		install := func(writable string) lab.Result {
			const script = `cp "$0" /run/ip-masq-copy
				for dir in /opt /usr/local /usr/libexec; do mount -t tmpfs tmpfs $dir; done
				[ ! -d /usr/lib/cni ] || mount -t tmpfs tmpfs /usr/lib/cni
				for dir in /usr/libexec/cni $1; do mkdir -p $dir; touch $dir/bridge; done
				mount -o remount,ro /usr/libexec
				/run/ip-masq-copy install && ls /usr/libexec/cni/* $1/*`
			return site.Exec(lab.Command{Args: []string{"unshare", "--mount", "sh", "-ec", script, site.Binary, writable}})
		}
		refused := install("")
		Expect(refused.Stderr).To(ContainSubstring("read-only: /usr/libexec/cni; add a writable one"))
		Expect(site.ReadFile(site.Conflist)).To(Equal(stock.JSON()))

		done := install("/opt/cni/bin")
		Expect(done.Err()).To(Succeed())
		Expect(done.Stderr).To(ContainSubstring("Skipping /usr/libexec/cni, which is read-only"))
		Expect(done.Stdout).To(HaveSuffix("/opt/cni/bin/bridge\n/opt/cni/bin/ip-masq\n/usr/libexec/cni/bridge\n"))
	})
})
