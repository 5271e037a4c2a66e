package config

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// poolPlaces has the two places of a to, which must read it alike.
var poolPlaces = []string{
	"snat: [{to: %s}]",
	"gateways: [{name: fixed, from: 10.1.0.0/16, nodes: [{address: 10.2.1.2, to: %s}]}]",
}

func TestPoolsAreRead(t *testing.T) {
	g := NewWithT(t)
	show := func(p policy.Pool) string { return fmt.Sprintf("{%v %t}", p.Addresses, p.Rotates) }
	for to, want := range map[string]string{
		"192.0.2.9/32":                      "{[192.0.2.9] false}",
		"[192.0.2.9], sticky: false":        "{[192.0.2.9] false}",
		"192.0.2.8/30":                      "{[192.0.2.8 192.0.2.9 192.0.2.10 192.0.2.11] false}",
		"'192.0.2.9, 192.0.2.2/31'":         "{[192.0.2.2 192.0.2.3 192.0.2.9] false}",
		"['fd00::/127', 192.0.2.9]":         "{[192.0.2.9] false}{[fd00:: fd00::1] false}",
		"'fd00::/127,10.9.0.1', sticky: no": "{[10.9.0.1] false}{[fd00:: fd00::1] true}",
	} {
		var ofEntries, ofNode string
		for _, entry := range mustLoad(t, fmt.Sprintf(poolPlaces[0], to)).Base.SNAT {
			ofEntries += show(entry.Sources())
			g.Expect(entry.To).To(Equal(entry.Sources().Addresses[0]))
		}
		node := mustLoad(t, fmt.Sprintf(poolPlaces[1], to)).Egress.Gateways[0].Nodes[0]
		for _, f := range plan.Families() {
			if pool := node.Pool(f); len(pool.Addresses) > 0 {
				ofNode += show(pool)
			}
		}
		g.Expect([]string{ofEntries, ofNode}).To(HaveEach(want), to)
	}
	full := mustLoad(t, "snat: [{to: [192.0.2.0/26, 'fd00::/122'], destinations: [10.0.0.0/8, 'fd01::/16']}]").Base.SNAT
	g.Expect(full).To(And(HaveLen(2), HaveEach(And(HaveField("Pool.Addresses", HaveLen(64)), HaveField("Destinations", HaveLen(1))))))
	// An entry with no destination left would match all.
	g.Expect(mustLoad(t, "snat: [{to: [192.0.2.9, 'fd00::9'], destinations: 10.0.0.0/8}]").Base.SNAT).To(HaveLen(1))
}

func TestBadPoolsAreRefused(t *testing.T) {
	g := NewWithT(t)
	for to, want := range map[string]string{
		"192.0.2.0/25":                      "at most 64 addresses in each family",
		"'2001:db8::/32'":                   "at most 64 addresses in each family",
		"[192.0.2.0/26, 192.0.2.64]":        "at most 64 addresses in each family",
		"[192.0.2.9, 192.0.2.8, 192.0.2.9]": "192.0.2.9 is given twice",
		"[192.0.2.9, 192.0.2.9, 192.0.2.8]": "192.0.2.9 is given twice",
		"[192.0.2.9, 192.0.2.8/30]":         "192.0.2.9 is given twice",
		"192.0.2.9/30":                      "host bits",
		"0.0.0.0/30":                        "use a unicast address",
		"255.255.255.252/30":                "use a unicast address",
		"'::ffff:192.0.2.8/126'":            "use a unicast address",
		"[192.0.2.9, '']":                   "is empty",
		"[[192.0.2.9]]":                     "is a list",
		"192.0.2.8/30, sticky: maybe":       "use true or false",
	} {
		for _, place := range poolPlaces {
			_, err := loadFile(fmt.Sprintf(place, to))
			g.Expect(err).To(MatchError(ContainSubstring(want)), place, to)
		}
	}
	for to, want := range map[string]string{"[]": "[0].to is empty", "','": "[0].to is empty", "[192.0.2.9, 192.0.2.9]": "given twice"} {
		_, err := loadFile(fmt.Sprintf(poolPlaces[0], to))
		g.Expect(err).To(MatchError(ContainSubstring(want)), to)
		// Release 0.2.0 took these of a gateway's node, so only validate refuses them.
		g.Expect(mustLoad(t, fmt.Sprintf(poolPlaces[1], to)).Flaws()).To(ConsistOf(MatchError(ContainSubstring(want))), to)
	}
}

func TestAContainerHasFewPools(t *testing.T) {
	g := NewWithT(t)
	entries := func(first, count int) string {
		var items []string
		for i := range count {
			items = append(items, fmt.Sprintf("{to: 192.0.2.%d/31, protocol: tcp, ports: %d}", 2*(first+i), first+i+1))
		}
		return "[" + strings.Join(items, ", ") + "]"
	}
	mustLoad(t, fmt.Sprintf("{snat: %s, workloads: [{match: {A: a}, snat: %s}, {match: {A: b}, snat: %s}]}", entries(0, 60), entries(56, 8), entries(70, 4)))
	_, err := loadFile(fmt.Sprintf("{snat: %s, workloads: [{match: {A: a}, snat: %s}]}", entries(0, 60), entries(60, 5)))
	g.Expect(err).To(MatchError(ContainSubstring("more than 64 different pools")))
}

func TestAPoolsEditKeepsItsTunnel(t *testing.T) {
	g := NewWithT(t)
	vni := func(to string) uint32 {
		gateway := mustLoad(t, fmt.Sprintf(poolPlaces[1], to)).Egress.Gateways[0]
		return gateway.VNI(gateway.Nodes[0])
	}
	four := vni("192.0.2.8/30")
	g.Expect([]uint32{vni("[192.0.2.1, 192.0.2.8/30]"), vni("192.0.2.10/31, sticky: false")}).To(HaveEach(four))
	// The other end must not be sent a family that it does not serve.
	g.Expect([]uint32{vni("[192.0.2.8/30, 'fd00::1']"), vni("'fd00::/126'"), vni("192.0.2.8")}).NotTo(ContainElement(four))

	node := egress.Node{Address: netip.MustParseAddr("10.2.1.2"), To: []netip.Addr{netip.MustParseAddr("192.0.2.8")}}
	g.Expect(fmt.Sprint([]egress.Node{node})).To(Equal("[{10.2.1.2 [192.0.2.8]}]"), "a path's ID is a hash of this")
}

func TestAWarningNamesTheFamilyThatIsNeverReached(t *testing.T) {
	settings := mustLoad(t, "snat:\n- {to: 192.0.2.1}\n- {to: [192.0.2.8/30, 'fd00::/126']}")
	NewWithT(t).Expect(settings.Ineffective(nil)).To(ConsistOf(HaveField("Message", HavePrefix("this snat entry can never apply in IPv4:"))))
}
