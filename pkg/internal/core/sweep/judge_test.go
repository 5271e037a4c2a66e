package sweep

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/store/records"
)

func TestJudge(t *testing.T) {
	addr, added := netip.MustParseAddr("10.0.0.2"), time.Unix(1000, 0)
	web := names.Attachment{Network: "pods", ContainerID: "web", IfName: "eth0"}
	lease := func(id string, after time.Duration) Leases { return Leases{addr: {id, added.Add(after), "eth0"}} }
	list := func(valid ...types.GCAttachment) Orders { return Orders{Valid: valid, HasValid: true} }

	for _, c := range []struct {
		name, boot string // the record's boot; "" for no record
		leases     Leases
		orders     Orders
		answers    bool
		// Each is "alive", or "dead" or "kept" and a part of the reason.
		ours, theirs string
	}{
		{name: "running", boot: "now", leases: lease("web", -1), ours: "alive", theirs: "alive"},
		{name: "running, no store", boot: "now", ours: "alive", theirs: "alive"},
		{name: "older than the plugin", leases: lease("web", 0), ours: "alive", theirs: "alive"},
		{name: "no record proves nothing", ours: "kept no lease store", theirs: "kept no lease store"},
		{name: "no lease", leases: Leases{}, ours: "dead no lease", theirs: "dead no lease"},
		{name: "wiped lease", boot: "now", leases: Leases{}, answers: true, ours: "kept still answers", theirs: "alive"},
		{name: "wiped lease, no record", leases: Leases{}, answers: true, ours: "kept still answers", theirs: "kept still answers"},
		{name: "the new owner answers", boot: "now", leases: lease("db", 1), answers: true, ours: "dead given to db", theirs: "dead given to db"},
		{name: "a lease outlived the boot", boot: "before", leases: lease("web", -1), ours: "dead earlier boot", theirs: "dead earlier boot"},
		{name: "back under its old ID", boot: "before", leases: lease("web", 1), ours: "dead earlier boot", theirs: "kept newer lease"},
		{name: "an empty list", boot: "now", leases: lease("web", -1), answers: true, orders: list(), ours: "dead GC", theirs: "dead GC"},
		{name: "listed with another interface", boot: "now", orders: list(types.GCAttachment{ContainerID: "web", IfName: "eth1"}), ours: "dead GC", theirs: "alive"},
		{name: "listed, with no lease", leases: Leases{}, orders: list(types.GCAttachment{ContainerID: "web", IfName: "eth0"}), ours: "alive", theirs: "alive"},
		{name: "named", boot: "now", answers: true, orders: Orders{Only: "web"}, ours: "dead named", theirs: "dead named"},
		{name: "another is named", boot: "before", orders: Orders{Only: "we"}, ours: "alive", theirs: "alive"},
	} {
		t.Run(c.name, func(t *testing.T) {
			own := Ours{Key: web.Key(), Names: web, Addresses: []netip.Addr{addr}, HasRules: true}
			e := Evidence{Orders: c.orders, Network: "pods", BootID: "now", Leases: c.leases}
			e.Answering = func([]netip.Addr) map[netip.Addr]bool { return map[netip.Addr]bool{addr: c.answers} }
			if c.boot != "" {
				own.Record = &records.Record{Attachment: web, BootID: c.boot, Added: added, Addresses: []netip.Prefix{netip.PrefixFrom(addr, 24)}}
				e.Records = []*records.Record{own.Record}
			}
			ours, theirs := e.Judge([]Ours{own}, []foreign.Rules{{Network: "pods", ContainerID: "web", Addresses: own.Addresses}})
			for i, got := range []Verdict{ours[0], theirs[0]} {
				want := []string{c.ours, c.theirs}[i]
				fate, reason, _ := strings.Cut(want, " ")
				if got.Dead != (fate == "dead") || (got.Reason == "") != (fate == "alive") || !strings.Contains(got.Reason, reason) {
					t.Errorf("verdict %d: got %+v, want %s", i, got, want)
				}
			}
		})
	}
}

func TestRulesWithNoNameAreJudgedByTheirKey(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.2")
	own := Ours{Key: names.Attachment{Network: "pods", ContainerID: "web", IfName: "eth0"}.Key(), Addresses: []netip.Addr{addr}, HasRules: true}
	for lease, dead := range map[Lease]bool{
		{ContainerID: "web", IfName: "eth0"}: false, {ContainerID: "web"}: false, {ContainerID: "db", IfName: "eth0"}: true,
	} {
		e := Evidence{Network: "pods", Leases: Leases{addr: lease}}
		if got, _ := e.Judge([]Ours{own}, nil); got[0].Dead != dead {
			t.Errorf("with %+v: got %+v", lease, got[0])
		}
	}
}
