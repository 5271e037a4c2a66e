package policy

import (
	"net/netip"
	"testing"
)

func ranges(texts ...string) (all []Range) {
	for _, text := range texts {
		all = append(all, Range{Prefix: netip.MustParsePrefix(text)})
	}
	return all
}

func TestDecide(t *testing.T) {
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	pod := Container{
		Addresses: []netip.Prefix{prefix("10.244.1.2/24"), prefix("fd00:1::2/64")},
		Routes:    []netip.Prefix{prefix("0.0.0.0/0"), prefix("0.0.0.0/1"), prefix("10.244.0.0/16"), prefix("172.20.0.0/16")},
	}
	tenExcept := func(p *Policy) {
		p.Network = Lists{Keep: ranges("10.0.0.0/8", "10.100.10.128/25"), Masquerade: ranges("10.100.10.0/24")}
	}
	ssh := func(p *Policy) {
		p.SNAT = []SNAT{{To: addr("2001:db8::9")}, {To: addr("192.0.2.9"), Protocol: TCP, Ports: []PortRange{{22, 22}}}}
	}
	gateway := func(p *Policy) {
		p.SNAT = []SNAT{{To: addr("192.0.2.9"), Protocol: UDP}, {Gateway: "fixed"}}
	}
	toPorts := func(p *Policy) { p.ToPorts = []PortRange{{2000, 2999}} }
	uplinks := func(p *Policy) { p.Interfaces = []string{"eth0", "ens*"} }

	for _, c := range []struct {
		name, to string
		change   func(*Policy)
		flow     Flow
		verdict  Verdict
		setting  string
		late     bool
	}{
		{name: "no match", to: "203.0.113.9", verdict: Masquerade, setting: "masquerade", late: true},
		{name: "no match, IPv6", to: "2001:db8::1", verdict: Masquerade, setting: "masquerade", late: true},
		{name: "masquerade off", to: "203.0.113.9", change: func(p *Policy) { p.Masquerade = false }, verdict: Yield, setting: "masquerade"},
		{name: "IPv6 off", to: "2001:db8::1", change: func(p *Policy) { p.EnableIPv6 = false }, verdict: Yield, setting: "enableIPv6"},
		{name: "a stranger", to: "203.0.113.9", flow: Flow{Source: addr("10.244.1.3")}, verdict: Yield, setting: "not the container's address"},
		{name: "marked", to: "10.244.1.3", flow: Flow{Mark: 0x4001}, verdict: Yield, setting: "yieldMark"},
		{name: "another mark", to: "10.244.1.3", flow: Flow{Mark: 1}, verdict: Keep, setting: "own subnet"},
		{name: "itself", to: "10.244.1.2", verdict: Yield, setting: "hairpin"},
		{name: "DNAT into the subnet", to: "10.244.1.3", flow: Flow{DNATed: true}, verdict: Yield, setting: "hairpin"},
		{name: "DNAT to another node", to: "10.244.2.3", flow: Flow{DNATed: true}, verdict: Keep, setting: "cluster range"},
		{name: "a route that is not the cluster's", to: "172.20.0.1", verdict: Masquerade, setting: "masquerade", late: true},
		{name: "half a default route", to: "100.64.0.1", verdict: Masquerade, setting: "masquerade", late: true},
		{name: "broadcast", to: "255.255.255.255", change: func(p *Policy) { p.Request.Masquerade = ranges("0.0.0.0/0") }, verdict: Keep, setting: "multicast or broadcast"},
		{name: "link-local", to: "169.254.10.1", verdict: Keep, setting: "masqLinkLocal"},
		{name: "link-local off", to: "169.254.10.1", change: func(p *Policy) { p.MasqLinkLocal = true }, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "exempt", to: "10.1.1.1", change: tenExcept, verdict: Keep, setting: "nonMasqueradeCIDRs"},
		{name: "exception", to: "10.100.10.1", change: tenExcept, verdict: Masquerade, setting: "masqueradeCIDRs"},
		{name: "exception's exception", to: "10.100.10.200", change: tenExcept, verdict: Keep, setting: "nonMasqueradeCIDRs"},
		{name: "a higher layer beats a longer prefix", to: "10.100.10.1", change: func(p *Policy) { tenExcept(p); p.Workload.Keep = ranges("0.0.0.0/0") }, verdict: Keep, setting: "nonMasqueradeCIDRs"},
		{name: "snat", to: "203.0.113.9", change: ssh, flow: Flow{Protocol: TCP, Port: 22}, verdict: FixedSource, setting: "snat"},
		{name: "snat's other ports", to: "203.0.113.9", change: ssh, flow: Flow{Protocol: TCP, Port: 23}, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "gateway", to: "203.0.113.9", change: gateway, verdict: Gateway, setting: "snat"},
		{name: "gateway, IPv6", to: "2001:db8::1", change: gateway, verdict: Gateway, setting: "snat"},
		{name: "an entry before the gateway's", to: "203.0.113.9", change: gateway, flow: Flow{Protocol: UDP}, verdict: FixedSource, setting: "snat"},
		{name: "gateway beats a mark", to: "203.0.113.9", change: gateway, flow: Flow{Mark: 0x4000}, verdict: Gateway, setting: "snat"},
		{name: "gateway beats masqueradeInterfaces", to: "203.0.113.9", change: func(p *Policy) { gateway(p); uplinks(p) }, verdict: Gateway, setting: "snat"},
		{name: "an exemption beats a gateway", to: "10.1.1.1", change: func(p *Policy) { gateway(p); tenExcept(p) }, verdict: Keep, setting: "nonMasqueradeCIDRs"},
		{name: "a gateway for all destinations spares the fleet", to: "10.2.1.2", change: func(p *Policy) { gateway(p); p.Fleet = ranges("10.2.1.2/32") }, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "an interface with no address", to: "2001:db8::1", change: func(p *Policy) { p.SNAT = []SNAT{{Interface: "wg0"}} }, verdict: Masquerade, setting: "snat"},
		{name: "link-local takes no gateway", to: "169.254.10.1", change: func(p *Policy) { gateway(p); p.MasqLinkLocal = true }, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "snat's interface is the one that counts", to: "203.0.113.9", change: func(p *Policy) { uplinks(p); p.SNAT = []SNAT{{To: addr("192.0.2.9"), Interface: "ens1"}} }, flow: Flow{OutInterface: "wg0"}, verdict: FixedSource, setting: "snat"},
		{name: "toPorts is early", to: "203.0.113.9", change: toPorts, flow: Flow{Protocol: UDP}, verdict: Masquerade, setting: "masquerade"},
		{name: "toPorts passes ICMP", to: "203.0.113.9", change: toPorts, flow: Flow{Protocol: 1}, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "explicit randomFully is early", to: "203.0.113.9", change: func(p *Policy) { p.RandomFully = RandomOff }, verdict: Masquerade, setting: "masquerade"},
		{name: "a listed interface", to: "203.0.113.9", change: uplinks, flow: Flow{OutInterface: "ens5"}, verdict: Masquerade, setting: "masquerade", late: true},
		{name: "another interface", to: "203.0.113.9", change: uplinks, flow: Flow{OutInterface: "eth01"}, verdict: Keep, setting: "masqueradeInterfaces"},
	} {
		t.Run(c.name, func(t *testing.T) {
			p, flow := Default(), c.flow
			if c.change != nil {
				c.change(&p)
			}
			if flow.Destination = addr(c.to); !flow.Source.IsValid() {
				if flow.Source = addr("10.244.1.2"); flow.Destination.Is6() {
					flow.Source = addr("fd00:1::2")
				}
			}
			if d := p.Decide(pod, flow); d.Verdict != c.verdict || d.Setting != c.setting || d.Late != c.late {
				t.Errorf("got %+v, want %s by %s, late %t", d, c.verdict, c.setting, c.late)
			}
		})
	}
}

func TestAMarkedFlowThatNobodyTakes(t *testing.T) {
	p, own := Default(), netip.MustParsePrefix("10.244.1.2/24")
	p.Network.Keep = ranges("10.240.0.0/16")
	for to, want := range map[string]Verdict{"203.0.113.9": Masquerade, "10.240.0.9": Keep, "10.244.1.2": ""} {
		d := p.Decide(Container{Addresses: []netip.Prefix{own}}, Flow{Source: own.Addr(), Destination: netip.MustParseAddr(to), Mark: 0xca6c})
		var got Verdict
		if d.Otherwise != nil {
			got = d.Otherwise.Verdict
		}
		if d.Verdict != Yield || got != want {
			t.Errorf("to %s: got %s and then %q, want yield and then %q", to, d.Verdict, got, want)
		}
	}
}
