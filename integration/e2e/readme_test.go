//go:build e2e

package e2e_test

import (
	"crypto/rand"
	_ "embed"
	"os/exec"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
	"ip-masq/integration/manual"
)

const readme = "README.md"

//go:embed readme_standins.sh
var standIns string

// reader types the manual's commands on a throwaway host, in a copy of the checkout.
type reader struct {
	*harness.Host
	goRoot string
}

func newReader(host *harness.Host) reader {
	GinkgoHelper()
	out, err := exec.Command("go", "env", "GOROOT", "GOCACHE", "GOMODCACHE").Output()
	Expect(err).NotTo(HaveOccurred())
	goEnv := strings.Split(string(out), "\n")
	// The host builds with the machine's caches, and must not write to them.
	host.Sh(`rm -f /opt/cni/bin/ip-masq
		cd; mkdir checkout
		tar -C "$1" -c --anchored --exclude=./.* --exclude=./bin --exclude=./dist . | tar -C checkout -x
		borrow() { mkdir "$1" "$1.upper" "$1.work"; mount -t overlay overlay -o "lowerdir=$2,upperdir=$PWD/$1.upper,workdir=$PWD/$1.work" "$1"; }
		borrow go-build "$2"
		borrow go-modules "$3"`, harness.ProjectPath("."), goEnv[1], goEnv[2])
	return reader{host, goEnv[0]}
}

func (r reader) enter(commands string) string {
	GinkgoHelper()
	return r.Sh(standIns+commands, harness.ProjectPath("."), r.goRoot, kubeconfig)
}

// commandBlocks returns those of a page, by their heading.
func commandBlocks(page string) map[string][]manual.Code {
	GinkgoHelper()
	all, err := manual.Read(harness.ProjectPath("."), page)
	Expect(err).NotTo(HaveOccurred())
	blocks := map[string][]manual.Code{}
	for _, code := range all {
		if code.Kind == "sh" || code.Kind == "console" {
			blocks[code.Heading] = append(blocks[code.Heading], code)
		}
	}
	return blocks
}

// follow runs the commands under some of a page's headings, and returns the last block's output.
// A console block is one command, and the output that it must have.
func (r reader) follow(page string, headings ...string) (output string) {
	GinkgoHelper()
	blocks := commandBlocks(page)
	for _, heading := range headings {
		Expect(blocks).To(HaveKey(heading))
		for _, block := range blocks[heading] {
			By(block.Place)
			if block.Kind == "sh" {
				output = r.enter(block.Text)
				continue
			}
			command, shown, _ := strings.Cut(strings.TrimSpace(block.Text), "\n")
			output = r.enter(strings.TrimPrefix(command, "$ "))
			varying := regexp.MustCompile(`\b([0-9a-f]{13}|eth0|` + harness.Uplink + `)\b`)
			Expect(varying.ReplaceAllString(output, "*")).To(Equal(varying.ReplaceAllString(shown, "*")), output)
		}
	}
	return output
}

// setUp follows the README for one runtime. Of its first block it takes only the last line, which installs.
func (r reader) setUp(headings ...string) string {
	GinkgoHelper()
	first := strings.TrimSpace(commandBlocks(readme)["ip-masq"][0].Text)
	r.enter(first[strings.LastIndex(first, "\n")+1:])
	return r.follow(readme, append([]string{"Set it up"}, headings...)...)
}

var _ = Describe("The README's commands", Label("readme"), func() {
	It("are all under the headings that these specs follow", func() {
		var headings []string
		for heading := range commandBlocks(readme) {
			headings = append(headings, heading)
		}
		Expect(headings).To(ConsistOf("ip-masq", "Set it up", "A node with a conflist", "Kubernetes", "Nomad", "podman", "Docker", "Check a connection"))
	})

	It("show the demo, and join a node with a conflist", func() {
		outside := harness.NewOutside()
		host := outside.NewHost("readme")
		outside.Route("10.88.0.0/16", host)
		stock := exampleConflist("containerd").with("bridge", `{"ipMasq": true}`)
		stock.Plugins = slices.DeleteFunc(stock.Plugins, func(entry map[string]any) bool { return entry["type"] == "ip-masq" })
		host.WriteFile("/etc/cni/net.d/10-stock.conflist", stock.text())
		host.StartContainerd("default")
		host.Run("ctr", "run", "--detach", "--null-io", "--cni", harness.Image, "web")
		web := workload{&host.Machine, []string{"ctr", "tasks", "exec", "--exec-id", rand.Text(), "web"}}
		Expect(web.seenBy(harness.Intranet)).To(Equal(host.Addr))

		user := newReader(host)
		Expect(user.follow(readme, "ip-masq")).To(ContainSubstring("THE LISTENER SAW"))
		user.follow(readme, "Set it up", "A node with a conflist")
		web.expectExempting("10.88.0.2")
	})

	It("join Kubernetes", func() {
		cluster := &kubeCluster{outside: harness.NewOutside(), token: rand.Text()}
		node := cluster.addNode("readme", "nftables")
		cluster.startControlPlane()
		cluster.awaitAPIServer()
		cluster.startControllers()
		cluster.join(node, "")
		cluster.awaitReady(node)

		newReader(node.Host).follow(readme, "Kubernetes")
		pod := cluster.startPods("web", "")[0]
		Expect(pod.seenBy(harness.Intranet)).To(Equal(pod.addr))
		Expect(pod.seenBy(harness.Internet)).To(Equal(node.Addr))
	})

	It("join Nomad", func() {
		node := newNomadNode()
		advice := newReader(node.Host).setUp("Nomad")
		node.cniPath = regexp.MustCompile(`cni_path = ".*"`).FindString(advice)
		node.start()
		node.run(nomadJob{name: "web", mode: "bridge", port: 8080}).expectExempting("172.26.64.2")
	})

	It("join podman, and trace a connection", func() {
		host := newPodmanHost("nftables", usualHelpers)
		web := host.run("web")
		newReader(host.Host).setUp("podman", "Check a connection")
		web.expectExempting("10.88.0.2")
	})

	It("join Docker", func() {
		host := newDockerHost("")
		newReader(host.Host).setUp("Docker")
		web := host.run("web", harness.Internet)
		host.awaitRecords(1)
		web.expectExempting(host.address("web", "bridge"))
	})
})
