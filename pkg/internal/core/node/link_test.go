package node_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/cniresult"
	fakelinks "ip-masq/pkg/internal/linux/links/fake"
)

func (f *fixture) addAheadOfLink(id string, n int) {
	eth0 := cniresult.Interface{Addresses: []netip.Prefix{netip.PrefixFrom(v4(n), 24)}}
	entry := fmt.Appendf(nil, `{"configPaths": [%q]}`, f.policyFile)
	f.Expect(f.node.Add(node.Request{Attachment: attachment(id), Interface: eth0, Entry: entry, AwaitsLink: true})).To(Succeed())
}

func TestASweepSparesAContainerThatAwaitsItsLink(t *testing.T) {
	f := newFixture(t)
	f.run("db")
	f.addAheadOfLink("web", 9)
	f.Expect(f.sync().Swept).To(BeEmpty())
	f.Expect(f.ruled(nftables)).To(ConsistOf("db", "web"))

	veth := f.stack.Plug(fakelinks.Veth{Far: 9, Addrs: []netip.Addr{v4(9)}})
	f.Expect(f.node.Link(attachment("web"), veth)).To(BeTrue())
	f.Expect(f.check("web")).To(Succeed())
	f.stack.Unplug(veth)
	f.sync()
	f.Expect(f.recorded()).To(ConsistOf("db"))
	f.Expect(f.node.Link(attachment("web"), veth)).To(BeFalse())
}

func TestALinkThatNeverComesLeavesNothing(t *testing.T) {
	f := newFixture(t)
	f.addAheadOfLink("web", 9)
	r, err := f.host.Records.Load(attachment("web").Key())
	f.Expect(err).NotTo(HaveOccurred())
	r.Added = r.Added.Add(-time.Hour)
	f.Expect(f.host.Records.Update(r)).To(Succeed())
	f.sync()
	f.Expect(f.recorded()).To(BeEmpty())
	f.Expect(f.ruled(nftables)).To(BeEmpty())
}
