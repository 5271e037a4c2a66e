package node_test

import (
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend/fake"
	"ip-masq/pkg/policy"
)

var nodeAddress = netip.MustParseAddr("192.0.2.1")

// flow is a connection from a container to a public server, which sees it come from seen.
func flow(from netip.Addr, port uint16, seen netip.Addr) conntrack.Flow {
	server := netip.MustParseAddrPort("203.0.113.7:53")
	return conntrack.Flow{
		Protocol: policy.UDP, Answered: true,
		Original: conntrack.Tuple{Source: netip.AddrPortFrom(from, port), Destination: server},
		Reply:    conntrack.Tuple{Source: server, Destination: netip.AddrPortFrom(seen, port)},
	}
}

func (f *fixture) loseState() {
	f.Expect(os.RemoveAll(filepath.Join(f.host.Records.Dir, "state.json"))).To(Succeed())
}

func TestEachVerbMendsTheDamageThatItMeets(t *testing.T) {
	damages := map[string]func(f *fixture, saved fake.Contents){
		"a flush":   func(f *fixture, _ fake.Contents) { f.table.Contents = fake.Contents{Epoch: f.table.Epoch} },
		"a restore": func(f *fixture, saved fake.Contents) { f.table.Contents = saved },
	}
	verbs := map[string]func(f *fixture){
		"a new ADD":      func(f *fixture) { f.run("new") },
		"a repeated ADD": func(f *fixture) { f.Expect(f.add("old", 2)).To(Succeed()) },
		"DEL":            func(f *fixture) { f.node.Del(attachment("leaving"), "") },
		"a repair":       func(f *fixture) { f.Expect(f.node.Repair(attachment("young"))).To(Succeed()) },
		"sync":           func(f *fixture) { f.sync() },
		"gc": func(f *fixture) {
			f.kill("leaving")
			f.Expect(f.node.Sweep(sweep.Request{}, false, false)).Error().To(Succeed())
		},
	}
	for damageName, damage := range damages {
		for verbName, verb := range verbs {
			t.Run(verbName+" after "+damageName, func(t *testing.T) {
				f := newFixture(t)
				f.run("old", "leaving")
				saved := f.table.Contents
				f.run("young")
				whole := maps.Clone(f.table.Rules)
				right, wrong := flow(v4(4), 1, nodeAddress), flow(v4(4), 2, v4(4))
				damage(f, saved)
				f.kernel.Flows = []conntrack.Flow{right, wrong}
				f.Expect(f.check("young")).NotTo(Succeed())

				verb(f)
				for _, addr := range []netip.Addr{v4(2), v6(2), v4(4), v6(4)} {
					f.Expect(f.table.Rules).To(HaveKeyWithValue(addr, whole[addr]))
				}
				f.Expect(f.check("young")).To(Succeed())
				f.Expect(f.kernel.Flows).To(ConsistOf(right))
				f.Expect(f.repairs()).To(BeEquivalentTo(1))
				f.Expect(f.sync().Repaired).To(BeEmpty())
			})
		}
	}
}
