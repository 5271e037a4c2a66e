package docker

import (
	"encoding/json"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

type labels = map[string]string

// withImage serves one image, called "image".
func withImage(t *testing.T, ofImage labels) *api {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	routes := http.NewServeMux()
	routes.HandleFunc("GET /images/image/json", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(map[string]map[string]labels{"Config": {"Labels": ofImage}})
	})
	server := http.Server{Handler: routes}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return newAPI(socket)
}

func TestOnlyAContainersOwnLabelsCount(t *testing.T) {
	g := NewWithT(t)
	a := withImage(t, labels{"ip-masq.snat-to": "192.0.2.1", "IP-MASQ.gateway": "one", composeProject: "shop", composeService: "api"})
	named := func(image string, own labels) (s sender) {
		s.name(t.Context(), a, container{ImageID: image, Names: []string{"/other/alias", "/web"}, Labels: own})
		return s
	}
	inherited := named("image", labels{"ip-masq.snat-to": "192.0.2.2", "IP-MASQ.gateway": "one", composeProject: "shop", composeService: "api"})
	g.Expect(inherited.Labels).To(Equal(labels{"ip-masq.snat-to": "192.0.2.2"}))
	g.Expect(inherited.ignored).To(ConsistOf("IP-MASQ.gateway"))
	g.Expect([]string{inherited.Name, inherited.ComposeProject, inherited.ComposeService}).To(Equal([]string{"web", "", ""}))

	built := named("image", labels{composeProject: "shop", composeService: "api", composeHash: "1"})
	g.Expect([]string{built.ComposeProject, built.ComposeService}).To(Equal([]string{"shop", "api"}))

	g.Expect(named("deleted", labels{"ip-masq.interface": "wg0"}).fault).To(MatchError(ContainSubstring("create the container again")))
	g.Expect(named("deleted", labels{composeProject: "shop"}).fault).NotTo(HaveOccurred())
}

func TestOnlyDockersBridgesAreJoined(t *testing.T) {
	var s state
	s.takeNetworks([]network{
		{ID: "aaaaaaaaaaaa0000", Driver: "bridge", Internal: true},
		{ID: "bbbbbbbbbbbb0000", Driver: "bridge", Options: labels{"com.docker.network.bridge.name": "apps0"}},
		{ID: "cccccccccccc0000", Driver: "macvlan", Options: labels{"com.docker.network.bridge.name": "lan0"}},
	})
	all := []string{"docker0", "apps0", "br-0123456789ab", "br-aaaaaaaaaaaa", "lan0", "br-lan", "br-ex", "nomad", "cni0"}
	NewWithT(t).Expect(slices.DeleteFunc(all, func(name string) bool { return !s.joins(name) })).To(Equal([]string{"docker0", "apps0", "br-0123456789ab"}))
}

// Whoever the sender turns out to be, a flow that the hold lets pass must have had the right source.
func TestWhatIsNotHeldHasOneSourceForAll(t *testing.T) {
	g := NewWithT(t)
	const entry = `{"configPaths": [], "masquerade": false, "nonMasqueradeCIDRs": ["10.1.0.0/16"],
		"snat": [{"to": "192.0.2.1", "destinations": ["10.2.0.0/16"]}, {"interface": "wg0", "destinations": ["10.3.0.0/16"]}],
		"allowRequests": {"masqueradeCIDRs": ["10.1.4.0/24"]},
		"workloads": [
			{"match": {"CONTAINER_NAME": "db"}, "nonMasqueradeCIDRs": ["10.2.4.0/24"], "allowRequests": {"nonMasqueradeCIDRs": ["10.4.0.0/16"]}},
			{"match": {"NETWORK_NAME": "mail"}, "snat": {"to": "192.0.2.2", "destinations": ["10.2.0.0/16"], "protocol": "tcp", "ports": [25]}}]}`
	rev, err := revisions.Open(t.TempDir()).Current("net", []byte(entry), false)
	g.Expect(err).NotTo(HaveOccurred())
	own := netip.MustParsePrefix("172.17.0.2/16")
	subject := policy.Container{Addresses: []netip.Prefix{own}}
	asking, err := config.RequestOfLabels(labels{"ip-masq.masquerade-cidrs": "10.1.4.0/24", "ip-masq.non-masquerade-cidrs": "10.4.0.0/16"}, nil)
	g.Expect(err).NotTo(HaveOccurred())

	passing := func(mayDropReplies bool) (passed []string) {
		unknown := policyOfUnknown(rev.Settings, mayDropReplies)
		held := policy.Policy{Served: true, SNAT: slices.Clone(unknown.Held)}
		for i := range held.SNAT {
			held.SNAT[i].To = own.Addr()
		}
		for _, to := range []string{"10.1.0.1:80", "10.1.4.1:80", "10.2.0.1:80", "10.2.0.1:25", "10.2.4.1:80", "10.3.0.1:80", "10.4.0.1:80", "203.0.113.1:25"} {
			end := netip.MustParseAddrPort(to)
			flow := policy.Flow{Source: own.Addr(), Destination: end.Addr(), Protocol: policy.TCP, Port: end.Port()}
			if held.Decide(subject, flow).Verdict != policy.Yield {
				continue
			}
			passed = append(passed, to)
			got := unknown.Network.Decide(subject, flow)
			for _, c := range []config.Container{{}, {Given: config.Given{Name: "db"}, Request: asking}, {Given: config.Given{Network: "mail"}}, {RepliesDropped: mayDropReplies}} {
				p, err := rev.Settings.Policy(c)
				g.Expect(err).NotTo(HaveOccurred())
				g.Expect(p.Decide(subject, flow)).To(And(HaveField("Verdict", got.Verdict), HaveField("To", got.To)), to)
			}
		}
		return passed
	}
	g.Expect(passing(false)).To(Equal([]string{"10.1.0.1:80", "10.2.0.1:80", "203.0.113.1:25"}))
	g.Expect(passing(true)).To(Equal([]string{"10.2.0.1:80", "203.0.113.1:25"}))
}

func TestAnUnknownSenderCanNeitherLookUpNorReachAHost(t *testing.T) {
	g := NewWithT(t)
	const entry = `{"configPaths": [], "snat": [{"to": "192.0.2.9", "destinations": ["10.1.0.0/16"], "hosts": ["a.example"], "protocol": "tcp", "ports": [22]}]}`
	rev, err := revisions.Open(t.TempDir()).Current("net", []byte(entry), false)
	g.Expect(err).NotTo(HaveOccurred())
	unknown := policyOfUnknown(rev.Settings, false)
	held := func(protocol policy.Protocol, port uint16) OmegaMatcher {
		return And(HaveField("Destinations", BeEmpty()), HaveField("Protocol", protocol), HaveField("Ports", []policy.PortRange{{First: port, Last: port}}))
	}
	g.Expect(unknown.Held).To(ConsistOf(held(policy.TCP, 22), held(policy.UDP, 53), held(policy.TCP, 53)))
	g.Expect(unknown.Network.SNAT).To(BeEmpty())
	g.Expect(rev.Settings.Base.SNAT[0].Destinations).To(HaveLen(1))
}
