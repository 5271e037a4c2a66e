package repair_test

import (
	"encoding/json"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// setup is one way to put a node together. Every container has both families,
// and every host port both TCP and UDP.
type setup struct {
	backend lab.Backend
	// main is "bridge" or "ptp".
	main string
	// rulesIn is where its ipMasq and portmap write: "iptables" or "nftables".
	rulesIn string
	// wrapped has the wrapper in place of our entry. Without comments, iptables
	// then refuses them, so that portmap's rules have none either.
	wrapped bool
	// beforePortmap puts our entry ahead of portmap's.
	beforePortmap bool
	noCensus      bool
}

// Each case runs on a few of these. Between them they pair each main plugin with
// each place for its rules, and both ways in with and without comments.
var (
	allNftables      = setup{backend: lab.Nftables, main: "bridge", rulesIn: "nftables"}
	likeNomad        = setup{backend: lab.Nftables, main: "bridge", rulesIn: "iptables", wrapped: true}
	likeNAS          = setup{backend: lab.Legacy.WithoutComments(), main: "bridge", rulesIn: "iptables", wrapped: true}
	bridgeOnIptables = setup{backend: lab.Legacy.WithoutComments(), main: "bridge", rulesIn: "iptables", beforePortmap: true}
	ptpOnIptables    = setup{backend: lab.NFT, main: "ptp", rulesIn: "iptables"}
	ptpOnNftables    = setup{backend: lab.Nftables, main: "ptp", rulesIn: "nftables"}
)

func (s setup) withoutCensus() setup {
	s.noCensus = true
	return s
}

// on declares one spec for each setup. Ginkgo's decorators may stand among them.
func on(text string, body func(*site), setupsAndDecorators ...any) {
	var setups []setup
	var decorators []any
	for _, item := range setupsAndDecorators {
		if s, ok := item.(setup); ok {
			setups = append(setups, s)
		} else {
			decorators = append(decorators, item)
		}
	}
	for _, s := range setups {
		words, labels := []string{s.main + " and portmap on " + s.rulesIn, "ours on " + s.backend.Name}, Label(s.backend.Name, "cleanup")
		if s.wrapped {
			words = append(words, "wrapped")
		}
		if s.backend.NoComments {
			words, labels = append(words, "no comments"), append(labels, "no-comments")
		}
		if s.wrapped && s.backend.NoComments {
			labels = append(labels, NeedsRealIptables...)
		}
		if s.noCensus {
			words = append(words, "cannot be seen from here")
		}
		It(text+" ("+strings.Join(words, ", ")+")", Offset(1), labels, decorators, func() { body(newSite(s)) })
	}
}

// site is a node of some setup, with the policy `exempting`.
type site struct {
	*lab.Node
	setup
	// network goes through ip-masq, and stock is the same from before it came.
	network, stock        lab.Network
	wrapperPath, realPath []string
}

const leaseDir = "/var/lib/cni/networks/pods"

func newSite(s setup) *site {
	GinkgoHelper()
	site := &site{Node: NewNode(s.backend), setup: s}
	site.NoCensus, site.realPath = s.noCensus, site.CNIPath
	if s.wrapped {
		WrapPlugins(site.Node)
	}
	if s.wrapped && s.backend.NoComments {
		Expect(site.RemoveCommentMatch()).To(Succeed())
	}
	site.wrapperPath = site.CNIPath
	WriteBackendFile(site.Node, s.backend)
	Expect(site.WriteFile(PolicyFile, ExemptingFile)).To(Succeed())
	site.network, site.stock = s.networks("pods", "cni0", SubnetV4, SubnetV6)
	return site
}

// networks returns a network with ip-masq and without.
func (s setup) networks(name, bridge string, subnets ...string) (network, stock lab.Network) {
	main, portmap := lab.Bridge(bridge, subnets...), lab.Portmap()
	if s.main == "ptp" {
		main = lab.PTP(subnets...)
	}
	main["ipMasq"], main["ipMasqBackend"], portmap["backend"] = true, s.rulesIn, s.rulesIn
	// portmap's hairpin rules triple its cost on iptables, so there only Nomad's setups have them.
	portmap["snat"] = s.wrapped || s.rulesIn == "nftables"
	stock = lab.NewNetwork(name, main, portmap)
	ours := lab.Config{"type": "ip-masq", "capabilities": portmap["capabilities"]}
	switch {
	case s.wrapped:
		return stock, stock
	case s.beforePortmap:
		return lab.NewNetwork(name, main, ours, portmap), stock
	}
	return lab.NewNetwork(name, main, portmap, ours), stock
}

// keepLeasesIn moves host-local's store of a network, and of its stock twin.
func keepLeasesIn(dir string, network lab.Network) {
	network.Plugins[0]["ipam"].(lab.Config)["dataDir"] = dir
}

func (s *site) writeConflist(network lab.Network) {
	GinkgoHelper()
	Expect(s.WriteFile("/etc/cni/net.d/10-"+network.Name+".conflist", network.JSON())).To(Succeed())
}

// job is a container that answers on one port of the node.
type job struct {
	*lab.Container
	port int
	// ours is set if it came through ip-masq, and so has a record and our policy.
	ours bool
}

// start runs a job through ip-masq, on the given addresses or the next free ones.
func (s *site) start(id string, port int, addresses ...string) job {
	GinkgoHelper()
	return job{s.serve(s.network, id, port, addresses), port, true}
}

// startStock runs a job through the real plugins alone.
func (s *site) startStock(id string, port int, addresses ...string) job {
	GinkgoHelper()
	return s.startStockOn(s.stock, id, port, addresses...)
}

func (s *site) startStockOn(stock lab.Network, id string, port int, addresses ...string) job {
	GinkgoHelper()
	s.CNIPath = s.realPath
	defer func() { s.CNIPath = s.wrapperPath }()
	return job{s.serve(stock, id, port, addresses), port, false}
}

func (s *site) serve(network lab.Network, id string, port int, addresses []string) *lab.Container {
	GinkgoHelper()
	c := Must(s.NewContainer(id)).Publish(lab.TCP, port).Publish(lab.UDP, port)
	if addresses != nil {
		c.Pin(addresses...)
	}
	Expect(c.Add(network)).To(Succeed())
	Expect(c.Listen(lab.Port)).To(Succeed())
	s.forgetNeighbours()
	return c
}

// forgetNeighbours spares a spec the wait for an address's old MAC to expire.
func (s *site) forgetNeighbours() {
	GinkgoHelper()
	Must(s.Run("ip", "neigh", "flush", "all"))
}

func (s *site) wipeLeases() {
	GinkgoHelper()
	Expect(s.Sh("rm -r " + leaseDir)).To(Succeed())
}

// expectAnswerer proves who answers a port of the node, in both families and
// protocols. The node itself does where no rule takes the port.
func expectAnswerer(node *lab.Node, name string, port int, nodeAddresses ...string) {
	GinkgoHelper()
	Expect(node.Listen(uint16(port))).To(Succeed())
	for _, address := range nodeAddresses {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			flow := lab.Flow{Protocol: protocol, To: net.JoinHostPort(address, strconv.Itoa(port))}
			Expect(node.Outside.Probe(flow)).To(HaveField("By", name), "%s to %s", protocol, flow.To)
		}
	}
}

// expectWorking proves that each job is masqueraded, and that its port reaches it.
func (s *site) expectWorking(jobs ...job) {
	GinkgoHelper()
	for _, j := range jobs {
		expectAnswerer(s.Node, j.ID, j.port, lab.NodeV4, lab.NodeV6)
		if j.ours {
			ExpectExempting(j.Container)
		} else {
			ExpectSources(j.Container, map[string]string{ElsewhereV4: lab.NodeV4, ElsewhereV6: lab.NodeV6})
		}
	}
}

func (s *site) expectFreePort(port int) {
	GinkgoHelper()
	expectAnswerer(s.Node, s.Name, port, lab.NodeV4, lab.NodeV6)
}

// expectNoRuleFor looks for a job's addresses and chains. It suits a job whose ID
// and addresses have not come back.
func (s *site) expectNoRuleFor(j job) {
	GinkgoHelper()
	names := regexp.MustCompile(`.*(` + strings.Join([]string{
		regexp.QuoteMeta(j.V4()), j.V6(), BridgeChain("pods", j.ID), PortmapChain("pods", j.ID),
	}, "|") + `)\b.*`)
	Expect(names.FindAllString(Must(s.Rules()), -1)).To(BeEmpty(), "rules of %s", j.ID)
}

// run returns what a command of the tool printed. It must succeed.
func (s *site) run(args ...string) string {
	GinkgoHelper()
	return Must(s.Run(append([]string{s.Binary}, args...)...))
}

// expectKeptInDoubt proves that gc --dry-run and doctor both tell of a job that
// the sweep keeps, gc with a reason.
func (s *site) expectKeptInDoubt(j job) {
	GinkgoHelper()
	type finding struct {
		Removed             bool
		ContainerID, Reason string
		Addresses           []string
	}
	var report struct{ Findings []finding }
	Expect(json.Unmarshal([]byte(s.run("gc", "--dry-run", "--json")), &report)).To(Succeed())
	about := slices.DeleteFunc(report.Findings, func(f finding) bool { return f.ContainerID != j.ID && !slices.Contains(f.Addresses, j.V4()) })
	Expect(about).To(HaveEach(And(HaveField("Removed", false), HaveField("Reason", Not(BeEmpty())))))
	Expect(Diagnose(s.Node)).To(ContainElement(HaveField("Message", Or(ContainSubstring(j.ID), ContainSubstring(j.V4())))))
}
