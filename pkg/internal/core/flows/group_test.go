package flows

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

func TestAGroupSaysWhatBecomesOfNewConnections(t *testing.T) {
	own, node := netip.MustParseAddr("10.244.1.2"), netip.MustParseAddr("192.0.2.1")
	for want, change := range map[string]Change{
		"sent by a gateway":                        {SeenAs: node, Verdict: policy.Gateway},
		"left to the node's other rules":           {SeenAs: node, Verdict: policy.Yield},
		"seen as 10.244.1.2":                       {SeenAs: node, Verdict: policy.Keep, NewSeenAs: own},
		"masqueraded":                              {SeenAs: own, Verdict: policy.Masquerade},
		"masqueraded with another address or port": {SeenAs: node, Verdict: policy.Masquerade},
	} {
		group := Group{Change: change, Connections: []Connection{{Source: netip.AddrPortFrom(own, 40000)}}}
		NewWithT(t).Expect(group.String()).To(HaveSuffix("; new ones are " + want))
	}
}
