package foreign

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/plugins/pkg/utils"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/xtables"
)

func TestChainNamesAreThePlugins(t *testing.T) {
	if ChainName(Bridge, "pods", "web") != utils.FormatChainName("pods", "web") ||
		ChainName(Portmap, "pods", "web") != utils.MustFormatChainNameWithPrefix("pods", "web", "DN-") {
		t.Error("they differ")
	}
}

func TestACommentMustHashToItsChain(t *testing.T) {
	chain := ChainName(Bridge, "pods", "web")
	for id, want := range map[string]string{"web": "web", "db": ""} {
		jump := xtables.Rule(fmt.Sprintf("-s 10.0.0.2/32 -m comment --comment %q -j %s", utils.FormatComment("pods", id), chain))
		found := InIPTables(backend.RuleSet{}, xtables.Chains{chain: nil, "CNI-HOSTPORT-DNAT": nil, "POSTROUTING": {jump}})
		if len(found) != 1 || found[0].ContainerID != want || fmt.Sprint(found[0].Addresses) != "[10.0.0.2]" {
			t.Errorf("comment for %s: got %+v", id, found)
		}
	}
}

func TestAnIDThatBridgeCutShort(t *testing.T) {
	const network = "containerd-net"
	id := strings.Repeat("ab", 32)
	comment := fmt.Sprintf("%s-%s, net: %s, if: eth0, id: %s", hexHash(network, 16), hexHash("eth0:"+id, 16), network, id)[:128]
	var r Rules
	if !r.readBridgeComment(comment) {
		t.Fatal("not read")
	}
	for _, c := range []struct {
		known []string
		want  string
	}{{[]string{"other", id, id}, id}, {[]string{"other"}, id[:58]}, {[]string{id, id[:63] + "0"}, ""}} {
		if got := (Network{Name: network, IDs: c.known}).Claim([]Rules{r}); len(got) != 1 || got[0].ContainerID != c.want {
			t.Errorf("among %v: got %+v", c.known, got)
		}
	}
}
