package integration_test

import (
	"fmt"
	"os"
	"strings"
	"sync"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/types"

	"ip-masq/integration/lab"
)

// The node's addresses on the usual network's bridge.
const gatewayV4, gatewayV6 = "10.244.1.1", "fd00:244:1::1"

// otherPods is a second network beside pods.
func otherPods(backend lab.Backend, settings string) lab.Network {
	return lab.NewNetwork("other", lab.Bridge("cni1", "10.245.1.0/24", "fd00:245:1::/64"), backend.Plugin(settings))
}

// expectSources proves, over TCP and UDP, which source each destination sees.
func expectSources(c *lab.Container, sources map[string]string) {
	GinkgoHelper()
	for to, source := range sources {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			Expect(c.SeenAs(lab.Flow{Protocol: protocol, To: to})).To(Equal(source), "%s from %s to %s", protocol, c.ID, to)
		}
	}
}

// expectUntranslated proves that no rule masquerades c.
func expectUntranslated(c *lab.Container) {
	GinkgoHelper()
	Expect(c.SeenBy(elsewhereV4)).To(Equal(c.V4()), "%s to elsewhere", c.ID)
	Expect(c.SeenBy(elsewhereV6)).To(Equal(c.V6()), "%s to elsewhere", c.ID)
}

// keepsSourcePorts tries enough ports that random ones cannot pass by chance.
func keepsSourcePorts(c *lab.Container, to string, firstPort int) bool {
	GinkgoHelper()
	own := c.V4()
	if strings.Contains(to, ":") {
		own = "[" + c.V6() + "]"
	}
	for port := firstPort; port < firstPort+4; port++ {
		answer := must(c.Probe(lab.Flow{Protocol: lab.UDP, To: to, From: fmt.Sprintf("%s:%d", own, port)}))
		if int(answer.Source.Port()) != port {
			return false
		}
	}
	return true
}

// failWith matches the Result of a plugin that printed nothing but a CNI error
// with this code (0 for any) and all of these words.
func failWith(code uint, words ...string) types.GomegaMatcher {
	text := func(r lab.Result) (string, error) {
		failure := r.CNIError()
		if failure == nil || code != 0 && failure.Code != code {
			return "", fmt.Errorf("want CNI error %d, got %+v", code, r)
		}
		return failure.Error(), nil
	}
	matchers := []types.GomegaMatcher{Not(BeEmpty())}
	for _, word := range words {
		matchers = append(matchers, ContainSubstring(word))
	}
	return WithTransform(text, And(matchers...))
}

// inBothFamilies runs a script twice, with $iptables set for each family and
// each $NAME of pairs set to its IPv4, then its IPv6 value.
func inBothFamilies(node *lab.Node, script string, pairs map[string][2]string) {
	GinkgoHelper()
	for family, command := range []string{"iptables", "ip6tables"} {
		variables := "iptables=" + command + "\n"
		for name, values := range pairs {
			variables += fmt.Sprintf("%s='%s'\n", name, values[family])
		}
		Expect(node.Sh(variables + script)).To(Succeed())
	}
}

// firewallCommands returns nft and every name of iptables.
func firewallCommands() []string {
	commands := []string{"nft"}
	for _, family := range []string{"iptables", "ip6tables"} {
		for _, variant := range []string{"", "-nft", "-legacy"} {
			commands = append(commands, family+variant, family+variant+"-save", family+variant+"-restore")
		}
	}
	return commands
}

// interposer makes some commands run a script first, for faults that the kernel
// will not produce on demand. The script finds the real command in $real, which
// runs next unless the script exits.
type interposer func(script string, commands ...string) (undo func())

// newInterposer puts stand-ins for the firewall commands on the node's PATH. The
// product probes each new program once, so call it before the first ADD.
func newInterposer(node *lab.Node) interposer {
	GinkgoHelper()
	Expect(node.Sh(`mkdir /run/stand-ins /run/scripts; cd /run/stand-ins
		for name in ` + strings.Join(firewallCommands(), " ") + `; do
			printf '#!/bin/sh\nreal=%s script=%s\n[ ! -e $script ] || . $script\nexec $real "$@"\n' $(command -v $name) /run/scripts/$name >$name
		done
		chmod +x *`)).To(Succeed())
	node.Path = append([]string{"/run/stand-ins"}, node.Path...)
	return func(script string, commands ...string) func() {
		for _, command := range commands {
			Expect(node.WriteFile("/run/scripts/"+command, script)).To(Succeed())
		}
		return func() { Expect(node.Sh("rm /run/scripts/*")).To(Succeed()) }
	}
}

// hideSbin uninstalls iptables and nft from the node until undo is called.
func hideSbin(node *lab.Node) (undo func()) {
	GinkgoHelper()
	const eachFolder = `for dir in $(realpath -q /sbin /usr/sbin /usr/local/sbin | sort -u); do %s "$dir"; done`
	Expect(node.Sh(fmt.Sprintf(eachFolder, "mount -t tmpfs empty"))).To(Succeed())
	return func() {
		GinkgoHelper()
		Expect(node.Sh(fmt.Sprintf(eachFolder, "umount"))).To(Succeed())
	}
}

// holdLock starts a process that holds the flock of a file until it is killed.
func holdLock(node *lab.Node, path string) *lab.Process {
	GinkgoHelper()
	holder := must(node.Start(lab.Command{Args: []string{"flock", "--no-fork", path, "sh", "-c", "echo held; exec sleep 600"}}))
	Eventually(holder.Output).Should(ContainSubstring("held"))
	return holder
}

// removeLeases takes a container's addresses out of host-local's store.
func removeLeases(node *lab.Node, c *lab.Container) {
	GinkgoHelper()
	Expect(node.Sh("cd /var/lib/cni/networks/pods; rm " + c.V4() + " " + c.V6())).To(Succeed())
}

// startWithout makes a container as a node with no ip-masq would, or as it
// stands just before our turn in the chain.
func startWithout(node *lab.Node, id string, network lab.Network) *lab.Container {
	GinkgoHelper()
	return must(node.RunContainer(id, network.Without("ip-masq")))
}

// sweepingADD starts a container whose ADD sweeps, as the first of a boot.
func sweepingADD(node *lab.Node, network lab.Network) *lab.Container {
	GinkgoHelper()
	c := startWithout(node, "newcomer", network)
	// Without a state, the ADD is the first of its boot.
	Expect(node.ForgetSweeps()).To(Or(Succeed(), MatchError(os.ErrNotExist)))
	Expect(node.Plugin(withHostPort(c.Call("ADD", network))).Err()).To(Succeed())
	return c
}

func withHostPort(call lab.Call) lab.Call {
	call.Input = call.Input.With(`{"runtimeConfig": {"portMappings": [{"HostPort": 81, "ContainerPort": 80, "Protocol": "tcp"}]}}`)
	return call
}

// concurrently runs f(0) to f(n-1) at once and waits for them.
func concurrently(n int, f func(i int)) {
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() {
			defer GinkgoRecover()
			f(i)
		})
	}
	group.Wait()
}

// probedInterposer is newInterposer for a node on which c runs already.
func probedInterposer(node *lab.Node, c *lab.Container, network lab.Network) interposer {
	GinkgoHelper()
	interpose := newInterposer(node)
	Expect(node.Plugin(c.Call("ADD", network)).Err()).To(Succeed())
	return interpose
}
