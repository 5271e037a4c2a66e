package desired_test

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	rules "ip-masq/pkg/internal/rules/guard"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func record(id string, addresses ...string) *records.Record {
	r := &records.Record{Attachment: names.Attachment{Network: "pods", ContainerID: id, IfName: "eth0"}, HostLink: links.Link{Name: "veth-" + id}}
	for _, addr := range addrs(addresses...) {
		r.Addresses = append(r.Addresses, netip.PrefixFrom(addr, 24))
	}
	return r
}

func member(r *records.Record, setting config.Guard) desired.Guarded {
	return desired.Guarded{Record: r, Settings: &config.Settings{Guard: setting}}
}

func TestEachSettingDecidesWhatIsGuardedAndWhatIsChecked(t *testing.T) {
	g := NewWithT(t)
	on, auto, off := member(record("on", "10.0.0.2"), config.GuardOn), member(record("auto", "10.0.0.3"), config.GuardAuto), member(record("off", "10.0.0.4"), config.GuardOff)
	g.Expect(desired.Guard(on, auto, off)).To(Equal(rules.Desired{
		{Container: "on", Veth: "veth-on", Addresses: addrs("10.0.0.2"), Guarded: true},
		{Container: "auto", Veth: "veth-auto", Addresses: addrs("10.0.0.3")},
	}))
	g.Expect(desired.Guard(on, auto, off).IsOn()).To(BeTrue())
	g.Expect(desired.Guard(auto, off).IsOn()).To(BeFalse())
}

func TestALostAddressAndASecondNameAreLeftOut(t *testing.T) {
	twin := record("twin", "10.0.0.2", "fd00::2")
	twin.Lost = addrs("10.0.0.2")
	want := desired.Guard(member(twin, config.GuardOn), member(twin.Follower("multus", false), config.GuardOn))
	NewWithT(t).Expect(want).To(HaveExactElements(HaveField("Addresses", addrs("fd00::2"))))
}

func TestEveryKindOfFixedSourceIsGuarded(t *testing.T) {
	to := func(text string) []policy.SNAT {
		return []policy.SNAT{{To: netip.MustParseAddr(text)}, {Gateway: "out"}}
	}
	allowing := func(text string) config.Allowance {
		return config.Allowance{SNATTo: []netip.Prefix{netip.MustParsePrefix(text), netip.MustParsePrefix("198.51.100.0/24")}}
	}
	settings := &config.Settings{
		Guard: config.GuardAuto, Base: policy.Policy{SNAT: to("192.0.2.1")}, AllowRequests: allowing("192.0.2.2/32"),
		Workloads: []config.Workload{{SNAT: to("192.0.2.3"), AllowRequests: allowing("192.0.2.4/32")}, {SNAT: to("192.0.2.1")}},
		Egress:    egress.Settings{Gateways: []egress.Gateway{{Name: "out", Nodes: []egress.Node{{To: addrs("192.0.2.5", "2001:db8::5")}}}}},
	}
	asking := record("asking", "10.0.0.2")
	asking.Container.Request.SNATTo = addrs("198.51.100.7")
	named := addrs("192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "192.0.2.5", "2001:db8::5")
	want := desired.Guard(desired.Guarded{Record: asking, Settings: settings}, desired.Guarded{Record: record("other", "10.0.0.3"), Settings: settings})
	NewWithT(t).Expect(want).To(HaveExactElements(
		HaveField("SNAT", append(named, addrs("198.51.100.7")...)),
		HaveField("SNAT", named),
	))
}
