package plan_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// cluster draws policies with names, and ranges for them, from few enough addresses that they nest and coincide.
type cluster struct{ *rand.Rand }

func (d cluster) addr(f plan.Family) netip.Addr {
	a, b := byte(d.IntN(3)), byte(d.IntN(3))
	if f == plan.IPv4 {
		return netip.AddrFrom4([4]byte{10, 9, a, b})
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 14: a, 15: b})
}

func (d cluster) prefixes(most int) (list []netip.Prefix) {
	for range d.IntN(most + 1) {
		addr := d.addr(plan.Families()[d.IntN(2)])
		list = append(list, netip.PrefixFrom(addr, addr.BitLen()-8*d.IntN(3)).Masked())
	}
	return list
}

func (d cluster) list(first ...string) string {
	for _, prefix := range d.prefixes(2) {
		first = append(first, `"`+prefix.String()+`"`)
	}
	for _, name := range []string{"kubernetes-pods", "kubernetes-nodes"} {
		if d.IntN(3) == 0 {
			first = append(first, name)
		}
	}
	return "[" + strings.Join(first, ",") + "]"
}

func (d cluster) layer(to string) string {
	return fmt.Sprintf("nonMasqueradeCIDRs: %s, masqueradeCIDRs: %s, snat: [{to: '%s', destinations: %s}]", d.list(), d.list(), to, d.list())
}

// settings returns nil for a policy that is refused, as one with a range in both lists is.
func (d cluster) settings() (*config.Settings, string) {
	text := fmt.Sprintf("{masquerade: %s, %s, workloads: [{match: {}, %s}]}", []string{"auto", "true", "false"}[d.IntN(3)],
		d.layer("192.0.2.9"), d.layer([]string{"192.0.2.8", "2001:db8::8"}[d.IntN(2)]))
	files, err := config.ParseFiles([]config.File{{Name: "a", Data: []byte(text)}})
	if err != nil {
		return nil, text
	}
	settings, _ := config.Merge(&config.Source{}, files, false)
	return settings, text
}

func TestChangingSetsDecideAsTheirRangesWrittenOutAndKeepTheirChains(t *testing.T) {
	g, d, tried := NewWithT(t), cluster{rand.New(rand.NewPCG(11, 12))}, 0
	pod := policy.Container{Addresses: []netip.Prefix{netip.MustParsePrefix("10.1.1.2/24"), netip.MustParsePrefix("fd01::2/64")}}
	for range 2000 {
		settings, text := d.settings()
		if settings == nil {
			continue
		}
		tried++
		family, served, sets := plan.Families()[d.IntN(2)], d.IntN(2) == 0, &plan.Sets{}
		hashes := map[string]bool{}
		for range 3 {
			c := config.Container{Served: served, RangesID: config.RangesInForce, Ranges: &config.ClusterRanges{Pods: d.prefixes(4), Nodes: d.prefixes(2)}}
			named, err := settings.NamedPolicy(c)
			g.Expect(err).NotTo(HaveOccurred())
			written, err := settings.Policy(c)
			g.Expect(err).NotTo(HaveOccurred())
			got := plan.Compile(&named, pod, plan.Target{Family: family, Names: c.Ranges}, sets)
			want := plan.Compile(&written, pod, plan.Target{Family: family}, &plan.Sets{})
			hashes[got[plan.Early].Hash+got[plan.Late].Hash] = true
			for range 12 {
				flow := policy.Flow{Destination: d.addr(family)}
				for hook := range plan.Hooks {
					if a, b := fate(got[hook], flow), fate(want[hook], flow); a != b {
						t.Fatalf("%s\nserved %t, %+v\nto %s, the %s hook gives %s, not %s", text, served, c.Ranges, flow.Destination, hook, a, b)
					}
				}
			}
		}
		g.Expect(hashes).To(HaveLen(1), text)
	}
	g.Expect(tried).To(BeNumerically(">", 500))
}

func fate(c *plan.Chain, f policy.Flow) string {
	if r := plan.Walk(c, f); r != nil {
		return fmt.Sprint(r.Action, r.Source)
	}
	return "nothing"
}

func TestContainersShareWhatIsInsideTheBuiltInLayer(t *testing.T) {
	p, sets := policy.Default(), &plan.Sets{}
	p.SNAT = []policy.SNAT{{To: netip.MustParseAddr("192.0.2.9"), Destinations: []netip.Prefix{netip.MustParsePrefix("169.254.7.0/24")}}}
	inside := func() *plan.Set {
		for _, r := range plan.Compile(&p, policy.Container{}, plan.Target{Family: plan.IPv4}, sets)[plan.Invalid].Rules {
			if r.Chain != nil && r.Chain.Rules[0].ToSet != nil {
				return r.Chain.Rules[0].ToSet
			}
		}
		return nil
	}
	NewWithT(t).Expect(inside()).To(And(Not(BeNil()), BeIdenticalTo(inside())))
}
