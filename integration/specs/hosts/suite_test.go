package hosts_test

import (
	"errors"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

func TestSpecs(t *testing.T) { RunSuite(t, "hosts") }

const (
	upstreamV4, upstreamV6 = "10.50.0.53", "fd00:50::53"
	exact, wild            = "sftp.partner.example", "eu.api.partner.example"

	// byName gives the spare addresses to what the containers named "client…" send to the partner.
	byName = `workloads:
  - match: {K8S_POD_NAME: "client*"}
    snat: [{to: [192.0.2.9, "2001:db8:1::9"], hosts: [SFTP.partner.example., "*.api.partner.example"]}]
`
	// unanswered is how long a spec waits for a reply that must not come.
	unanswered = 700 * time.Millisecond
)

var onNftables = Label("nftables", "hosts")

// site is a node whose resolv.conf names the upstream resolver, and systemd-resolved its IPv6 address.
type site struct {
	*lab.Node
	pods    lab.Network
	watcher *lab.Process
}

func newSite(policy string) *site {
	GinkgoHelper()
	s := &site{Node: NewNode(lab.Nftables), pods: Pods(lab.Nftables, "{}")}
	Expect(s.Outside.ServeZone(&lab.Zone{}, upstreamV4, upstreamV6)).To(Succeed())
	Expect(s.UseResolver(upstreamV4)).To(Succeed())
	Expect(s.WriteFile("/run/systemd/resolve/resolv.conf", "nameserver "+upstreamV6)).To(Succeed())
	WritePolicy(s.Node, policy)
	return s
}

func startWatcher(n *lab.Node) *lab.Process {
	GinkgoHelper()
	watcher := Must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	Eventually(watcher.Output, "1m").Should(ContainSubstring("learning the addresses of hosts"))
	return watcher
}

func (s *site) watch() {
	GinkgoHelper()
	s.watcher = startWatcher(s.Node)
}

// hang stops the watcher between two syncs, so that the commands can still have the node's lock.
func (s *site) hang() {
	GinkgoHelper()
	Expect(s.Do(func() error {
		lock, err := os.Open(NodeLock)
		if err != nil {
			return err
		}
		return errors.Join(syscall.Flock(int(lock.Fd()), syscall.LOCK_EX), s.watcher.Pause(), lock.Close())
	})).To(Succeed())
}

// awaitAlive returns once the kernel queues every reply, and not only those for listed names.
func (s *site) awaitAlive() {
	GinkgoHelper()
	Eventually(s.queuesAll, "1m", "50ms").Should(BeTrue())
}

// queuesAll reads the set that the watcher renews. The metric would take seconds on an emulated machine.
func (s *site) queuesAll() (all bool, err error) {
	err = s.Host.Do(func() error {
		var conn nftables.Conn
		tables, err := conn.ListTablesOfFamily(nftables.TableFamilyINet)
		for _, table := range tables {
			if strings.HasPrefix(table.Name, "cni_ip_masq_dns_") {
				elements, err := conn.GetSetElements(&nftables.Set{Table: table, Name: "alive"})
				all = len(elements) > 0
				return err
			}
		}
		return err
	})
	return all, err
}

func (s *site) metrics() string { return s.Tool("metrics").Stdout }

func (s *site) run(name string) *lab.Container {
	GinkgoHelper()
	return runOn(s.Node, s.pods, name)
}

func runOn(n *lab.Node, network lab.Network, name string) *lab.Container {
	GinkgoHelper()
	return RunNamedPod(n, network, name, "shop", name)
}

func (s *site) apply(policy string) {
	GinkgoHelper()
	WritePolicy(s.Node, policy)
	Expect(s.Tool("sync").Err()).To(Succeed())
}

// lookUp returns a name's first address.
func lookUp(c *lab.Container, q lab.Question) string {
	GinkgoHelper()
	return Must(c.Lookup(q))[0]
}

func upstream(name string) lab.Question { return lab.Question{Resolver: upstreamV4, Name: name} }

func ofFamily(addr, v4, v6 string) string {
	if strings.Contains(addr, ":") {
		return v6
	}
	return v4
}

func expectChosen(c *lab.Container, addr string, why ...any) {
	GinkgoHelper()
	Expect(c.SeenBy(addr)).To(Equal(ofFamily(addr, lab.SpareV4, lab.SpareV6)), "%s to %s %+v", c.ID, addr, why)
}

func expectMasqueraded(c *lab.Container, addr string, why ...any) {
	GinkgoHelper()
	Expect(c.SeenBy(addr)).To(Equal(ofFamily(addr, lab.NodeV4, lab.NodeV6)), "%s to %s %+v", c.ID, addr, why)
}

func onPort(addr string, port uint16) string {
	return netip.AddrPortFrom(netip.MustParseAddr(addr), port).String()
}
