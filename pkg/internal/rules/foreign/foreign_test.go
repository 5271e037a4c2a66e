package foreign

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/plugins/pkg/utils"
	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/xtables"
)

var web = names.Attachment{Network: "pods", ContainerID: "web"}

func read(nat xtables.Chains) (*Plugins, backend.Traces) {
	var p Plugins
	var traces backend.Traces
	p.readChains(backend.RuleSet{}, nat, &traces)
	return &p, traces
}

func TestACommentMustHashToItsChain(t *testing.T) {
	chain := web.BridgeChain()
	for id, want := range map[string]string{"web": "web", "db": ""} {
		jump := xtables.Rule(fmt.Sprintf("-s 10.0.0.2/32 -m comment --comment %q -j %s", utils.FormatComment("pods", id), chain))
		_, traces := read(xtables.Chains{chain: nil, "CNI-HOSTPORT-DNAT": nil, "POSTROUTING": {jump}})
		if found := traces.Claims; len(found) != 1 || found[0].Owner.ContainerID != want || found[0].Addr.String() != "10.0.0.2" {
			t.Errorf("comment for %s: got %+v", id, found)
		}
	}
}

func TestAnIDThatBridgeCutShort(t *testing.T) {
	g, id := NewWithT(t), strings.Repeat("ab", 32)
	whole := fmt.Sprintf("%s-%s, net: containerd-net, if: eth0, id: %s", shortHash("containerd-net"), shortHash("eth0:"+id), id)
	for comment, want := range map[string]string{whole: id, whole[:128]: id[:58]} {
		var c backend.Claim
		g.Expect(readBridgeComment(&c, comment)).To(BeTrue())
		g.Expect(c.Owner.ContainerID).To(Equal(want))
		g.Expect(c.IDIsCut).To(Equal(want != id))
	}
}

func TestAChainGoesOnlyWithItsLastClaim(t *testing.T) {
	const mark, old, fresh = "-s 127.0.0.1/32 -j CNI-HOSTPORT-SETMARK", "-p tcp --dport 80 -j DNAT --to-destination 10.0.0.2:80", "-p tcp --dport 80 -j DNAT --to-destination 10.0.0.3:80"
	g, name := NewWithT(t), web.PortmapChain()
	table := func(rules ...xtables.Rule) xtables.Chains {
		return xtables.Chains{name: rules, "CNI-HOSTPORT-DNAT": {xtables.Rule("-j " + name)}}
	}
	p, traces := read(table(mark, old))
	g.Expect(traces.Claims).To(HaveLen(1))
	script := func(write func([]rules, map[string]*chain) []byte, now xtables.Chains) string {
		return strings.ReplaceAll(string(write(p.read, chainsIn(now))), name, "X")
	}
	g.Expect(script(removal, table(mark, old))).To(Equal("*nat\n-D X " + mark + "\n-D X " + old + "\n-D CNI-HOSTPORT-DNAT -j X\n-X X\nCOMMIT\n"))
	g.Expect(script(removal, table(mark, old, fresh))).To(Equal("*nat\n-D X " + old + "\nCOMMIT\n"))
	g.Expect(script(removal, nil)).To(BeEmpty())
	g.Expect(script(restoration, nil)).To(Equal("*nat\n-N X \n-A X " + mark + "\n-A X " + old + "\n-A CNI-HOSTPORT-DNAT -j X\nCOMMIT\n"))
	g.Expect(script(restoration, table(mark, old))).To(BeEmpty())
}
