// Package integration_test proves the product from outside: it runs bin/ip-masq
// in throwaway nodes and believes only what a listener saw.
//
// Labels select specs: the back end's name, "no-comments", "slow", and what a spec
// needs of iptables ("random-fully", "real-iptables").
package integration_test

import (
	"cmp"
	"os"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/lab"
)

func TestIntegration(t *testing.T) {
	_, err := os.Stat("../bin/plugins/bridge")
	if (err != nil || os.Geteuid() != 0) && os.Getenv("CI") != "true" {
		t.Skip("needs root and the programs in bin/; run `make test`")
	}
	RegisterFailHandler(Fail)
	SetDefaultEventuallyTimeout(10 * time.Second)
	suite, reporter := GinkgoConfiguration()
	if !strings.Contains(suite.LabelFilter, "esp") {
		suite.LabelFilter = "!esp && (" + cmp.Or(suite.LabelFilter, "!esp") + ")"
	}
	RunSpecs(t, "ip-masq", suite, reporter)
}

var (
	// needsRandomFully marks specs that iptables before 1.6.2 cannot pass.
	needsRandomFully = Label("random-fully")
	// needsRealIptables marks specs that cannot run under a shim, because they
	// switch variants or put their own programs on the PATH.
	needsRealIptables = Label("real-iptables")
	// needsESP marks specs that make e2e runs on Debian's kernel, and make test leaves out.
	needsESP = Label("esp")
	// slow marks specs that take seconds: big inputs, or a time-out to wait for.
	// They start first, so that no run ends with one of them alone.
	slow = []any{Label("slow"), SpecPriority(1)}
)

// The usual network, and the addresses of its first container.
const (
	subnetV4, podV4 = "10.244.1.0/24", "10.244.1.2"
	subnetV6, podV6 = "fd00:244:1::/64", "fd00:244:1::2"

	// exempting keeps the source for exemptV4 and exemptV6, but not for
	// elsewhereV4 and elsewhereV6.
	exempting                = `{"nonMasqueradeCIDRs": ["10.240.0.0/16", "fd00:240::/32"]}`
	exemptV4, exemptV6       = "10.240.0.9", "fd00:240::9"
	elsewhereV4, elsewhereV6 = "203.0.113.9", "2001:db8:113::9"
)

// onEachBackend declares the specs of body once for each of the three back ends.
func onEachBackend(subject string, body func(lab.Backend)) bool {
	return onBackends(lab.Backends, subject, body)
}

// inEachMode is onEachBackend, and both iptables variants again without comments.
func inEachMode(subject string, body func(lab.Backend)) bool {
	return onEachBackend(subject, body) &&
		onBackends([]lab.Backend{lab.NFT.WithoutComments(), lab.Legacy.WithoutComments()}, subject, body)
}

func onBackends(backends []lab.Backend, subject string, body func(lab.Backend)) bool {
	for _, backend := range backends {
		name, labels := backend.Name, Label(backend.Name)
		if backend.NoComments {
			name, labels = name+" without comments", append(labels, "no-comments")
		}
		Describe(subject+" on "+name+":", labels, func() { body(backend) })
	}
	return true
}

// newNode boots a node for one spec, and prints its rules if the spec fails.
func newNode(backend lab.Backend) *lab.Node {
	GinkgoHelper()
	node := must(lab.NewNode(backend.Iptables))
	DeferCleanup(func() {
		if CurrentSpecReport().Failed() {
			rules, _ := node.Rules()
			GinkgoWriter.Printf("The node's rules:\n%.8000s\n", rules)
		}
		Expect(node.Close()).To(Succeed())
	})
	return node
}

// pods returns the usual network: a dual-stack bridge, then ip-masq.
func pods(backend lab.Backend, settings string) lab.Network {
	return lab.NewNetwork("pods", lab.Bridge("cni0", subnetV4, subnetV6), backend.Plugin(settings))
}

// expectExempting proves with packets that c has the policy `exempting`.
func expectExempting(c *lab.Container) {
	GinkgoHelper()
	Expect(c.SeenBy(exemptV4)).To(Equal(c.V4()), "%s to an exempt range", c.ID)
	Expect(c.SeenBy(elsewhereV4)).To(Equal(lab.NodeV4), "%s to elsewhere", c.ID)
	if c.V6() != "" {
		Expect(c.SeenBy(exemptV6)).To(Equal(c.V6()), "%s to an exempt range", c.ID)
		Expect(c.SeenBy(elsewhereV6)).To(Equal(lab.NodeV6), "%s to elsewhere", c.ID)
	}
}

func must[T any](value T, err error) T {
	GinkgoHelper()
	Expect(err).NotTo(HaveOccurred())
	return value
}

// skipOutsideCI skips a spec that this machine cannot run. In CI it fails it.
func skipOutsideCI(reason string) {
	GinkgoHelper()
	if os.Getenv("CI") == "true" {
		Fail(reason)
	}
	Skip(reason)
}
