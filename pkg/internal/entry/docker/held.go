package docker

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/hold"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// From this release on, Docker may drop the replies to a container that keeps its source.
const firstToDropReplies = 28

// recorded returns the live records of Docker's containers, by the name of their veth.
func recorded(node *inventory.Snapshot) map[string]*records.Record {
	byVeth := map[string]*records.Record{}
	for _, r := range node.Live {
		if names.Docker.Owns(r.Network) {
			byVeth[r.HostLink.Name] = r
		}
	}
	return byVeth
}

// wantedHold goes by the policy that a new container would get now. If that cannot be had, it holds all.
func wantedHold(node *inventory.Snapshot, s *state, census links.Census) (*hold.Policy, hold.Senders, error) {
	senders := hold.Senders{Bridges: append([]string{"docker0"}, s.Bridges...), Known: slices.Clone(s.Earlier)}
	for _, bridge := range slices.Sorted(maps.Keys(census.Bridges)) {
		if strings.HasPrefix(bridge, hold.NewBridges) && !s.joins(bridge) {
			senders.Others = append(senders.Others, bridge)
		}
	}
	mayDropReplies := s.Release == 0 || s.Release >= firstToDropReplies
	for veth, r := range recorded(node) {
		senders.Known = append(senders.Known, hold.Sender{Veth: veth, Addresses: r.Addresses})
		mayDropReplies = mayDropReplies || r.Container.RepliesDropped
	}
	rev, err := node.Policies().Current(names.Docker.DefaultNetwork(), config.EngineEntry(), false)
	if err != nil {
		return holdAll(), senders, err
	}
	if mask := uint32(rev.Settings.Egress.Mask); mask&hold.Mark != 0 {
		err = fmt.Errorf("gatewayMark %#x has the bit %#x, which marks Docker's new containers; choose other bits", mask, hold.Mark)
	}
	return policyOfUnknown(rev.Settings, mayDropReplies), senders, err
}

func holdAll() *hold.Policy {
	return &hold.Policy{Held: []policy.SNAT{{}}, Network: policy.Policy{Served: true, EnableIPv6: true}}
}

// policyOfUnknown holds each flow that a workload or a request could give another source than
// the network's policy does, and each that leaves by a gateway or an interface.
func policyOfUnknown(s *config.Settings, mayDropReplies bool) *hold.Policy {
	network, err := s.Policy(config.Container{})
	if err != nil || s.NamesCluster {
		return holdAll()
	}
	p := &hold.Policy{Network: network}
	var ranges []netip.Prefix
	holdLists := func(lists ...[]policy.Range) {
		for _, r := range slices.Concat(lists...) {
			ranges = append(ranges, r.Prefix)
		}
	}
	allowances := []config.Allowance{s.AllowRequests}
	for _, w := range s.Workloads {
		holdLists(w.Lists.Keep, w.Lists.Masquerade)
		p.Held, allowances = append(p.Held, w.SNAT...), append(allowances, w.AllowRequests)
	}
	for _, a := range allowances {
		ranges = slices.Concat(ranges, a.Keep, a.Masquerade)
		if len(a.SNATTo)+len(a.Gateways)+len(a.Interfaces) > 0 {
			p.Held = append(p.Held, policy.SNAT{})
		}
	}
	p.Network.SNAT = nil
	for _, entry := range network.SNAT {
		if entry.Diverts() || len(entry.Hosts) > 0 {
			p.Held = append(p.Held, entry)
		} else {
			p.Network.SNAT = append(p.Network.SNAT, entry)
		}
	}
	for i, entry := range p.Held {
		if len(entry.Hosts) > 0 {
			p.Held[i].Destinations = nil // any may be a host's
		}
	}
	if len(s.Hosts()) > 0 {
		// Nothing is learnt from an unknown sender's lookups.
		dns := []policy.PortRange{{First: 53, Last: 53}}
		p.Held = append(p.Held, policy.SNAT{Protocol: policy.UDP, Ports: dns}, policy.SNAT{Protocol: policy.TCP, Ports: dns})
	}
	if mayDropReplies {
		holdLists(network.Network.Keep)
	}
	if len(ranges) > 0 {
		p.Held = append(p.Held, policy.SNAT{Destinations: ranges})
	}
	return p
}

// lostExemptions returns a fault for each network on which Docker's rule has cost a container an exemption.
func lostExemptions(node *inventory.Snapshot) (faults []string) {
	for _, r := range recorded(node) {
		if !r.Container.RepliesDropped {
			continue
		}
		otherwise := *r
		otherwise.Container.RepliesDropped = false
		if p, err := node.PolicyOf(&otherwise); err == nil && exempts(p) {
			_, network := names.SplitNetwork(r.Network)
			faults = append(faults, lostExemption(network))
		}
	}
	slices.Sort(faults)
	return slices.Compact(faults)
}

func lostExemption(network string) string {
	return fmt.Sprintf("nonMasqueradeCIDRs is not applied on Docker's network %q, because Docker would drop the replies. "+
		"Docker's settings allow-direct-routing, trusted_host_interfaces and gateway mode \"routed\" each let them in, "+
		"but also open ports that are published on 127.0.0.1 to the LAN. snat needs none of them", network)
}

func exempts(p policy.Policy) bool {
	return len(p.Network.Keep)+len(p.Workload.Keep)+len(p.Request.Keep) > 0
}
