package node_test

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/linux/links"
	fakelinks "ip-masq/pkg/internal/linux/links/fake"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/backend/fake"
	"ip-masq/pkg/internal/store/logging"
)

var (
	nftables  = backend.RuleSet{Backend: backend.NFTables}
	iptables4 = backend.RuleSet{Backend: backend.IPTablesNFT, Family: 4}
	iptables6 = backend.RuleSet{Backend: backend.IPTablesNFT, Family: 6}
)

// fixture is a node with real files, and a fake kernel and network stack.
type fixture struct {
	*WithT
	node   *node.Node
	host   inventory.Host
	kernel *fake.Kernel
	stack  *fakelinks.Stack
	// table is the rule set that auto chooses.
	table      *fake.Table
	policyFile string
	veths      map[string]links.Link
}

func newFixture(t *testing.T) *fixture {
	dir := t.TempDir()
	f := &fixture{
		WithT: NewWithT(t), kernel: &fake.Kernel{}, stack: &fakelinks.Stack{NetNS: 1},
		policyFile: filepath.Join(dir, "policy.yaml"), veths: map[string]links.Link{},
	}
	f.host = inventory.NewHost(filepath.Join(dir, "data"), logging.ForCommand(slog.New(slog.DiscardHandler)))
	f.host.OpenKernel, f.host.Stack, f.host.SharedLock = f.kernel.Open, f.stack, filepath.Join(dir, "shared.lock")
	f.host.Conflists = func() []conflist.Network {
		return []conflist.Network{{Name: "pods", Veths: true, Bridge: fakelinks.BridgeName}}
	}
	f.node, f.table = node.On(f.host), f.kernel.At(nftables)
	f.writePolicy("{}")
	return f
}

func (f *fixture) writePolicy(text string) {
	f.Expect(os.WriteFile(f.policyFile, []byte(text), 0o600)).To(Succeed())
}

func attachment(id string) names.Attachment {
	return names.Attachment{Network: "pods", ContainerID: id, IfName: "eth0"}
}

func v4(n int) netip.Addr { return netip.MustParseAddr(fmt.Sprint("198.51.100.", n)) }

func v6(n int) netip.Addr { return netip.MustParseAddr(fmt.Sprint("2001:db8:51::", n)) }

// start gives a container the nth address of each family, and makes our ADD.
func (f *fixture) start(id string, n int) error {
	f.veths[id] = f.stack.Plug(fakelinks.Veth{Far: links.Namespace(len(f.veths)), Addrs: []netip.Addr{v4(n), v6(n)}})
	return f.add(id, n)
}

func (f *fixture) add(id string, n int) error {
	eth0 := cniresult.Interface{Addresses: []netip.Prefix{netip.PrefixFrom(v4(n), 24), netip.PrefixFrom(v6(n), 64)}}
	entry := fmt.Appendf(nil, `{"configPaths": [%q]}`, f.policyFile)
	return f.node.Add(node.Request{Attachment: attachment(id), Interface: eth0, Entry: entry})
}

// run starts containers at the addresses 2, 3 and so on.
func (f *fixture) run(ids ...string) {
	for _, id := range ids {
		f.Expect(f.start(id, 2+len(f.veths))).To(Succeed())
	}
}

// kill ends a container with no DEL.
func (f *fixture) kill(id string) { f.stack.Unplug(f.veths[id]) }

func (f *fixture) check(id string) error { return f.node.Check(attachment(id), nil) }

func (f *fixture) sync() node.SyncReport {
	report, err := f.node.Sync(false)
	f.Expect(err).NotTo(HaveOccurred())
	return report
}

// ruled returns the ID of each container that has rules in a rule set.
func (f *fixture) ruled(set backend.RuleSet) (ids []string) {
	seen := map[string]bool{}
	for _, rules := range f.kernel.At(set).Rules {
		if id := rules.Names.ContainerID; !seen[id] {
			seen[id], ids = true, append(ids, id)
		}
	}
	return ids
}

func (f *fixture) recorded() (ids []string) {
	all, unreadable, err := f.host.Records.All()
	f.Expect(unreadable, err).To(BeEmpty())
	for _, r := range all {
		ids = append(ids, r.ContainerID)
	}
	return ids
}

func (f *fixture) program(n int) string { return f.table.Rules[v4(n)].Program }

func (f *fixture) repairs() (count uint64) {
	f.Expect(f.node.Read(func(s *node.View) error {
		count = s.State.DriftRepairs
		return nil
	})).To(Succeed())
	return count
}
