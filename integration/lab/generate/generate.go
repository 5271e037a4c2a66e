// Package generate draws random policies and flows for property tests.
//
// A Case is built twice, side by side: as the settings that a user would write,
// and as the policy.Policy that they should mean. The product's own parser has
// no part in the second, so it is tested too.
package generate

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	"pgregory.net/rapid"

	"ip-masq/integration/lab"
	"ip-masq/pkg/policy"
)

// The container's subnets, and the cluster range of its routes, if any.
const (
	subnetV4, subnetV6 = "10.244.1.0/24", "fd00:244:1::/64"
	clusterRange       = "10.244.0.0/16"
)

// Ranges and destinations are drawn from these few small areas, so that they
// often nest, touch and straddle an uplink, the cluster range or link-local.
// None holds the subnets, the node or any cloud's metadata address.
var areas = []netip.Prefix{
	netip.MustParsePrefix("10.244.2.0/26"),
	netip.MustParsePrefix("169.254.10.0/26"),
	netip.MustParsePrefix("172.31.255.192/26"),
	netip.MustParsePrefix("203.0.113.0/26"),
	netip.MustParsePrefix("2001:db8:ffff::/122"),
	netip.MustParsePrefix("fd00:240::/122"),
}

// Ports holds every port that a Trip may have.
var Ports = []uint16{22, 7999, 8000, 8100, 8101}

// marks holds the mark that MarkScript gives to packets for each port: a VPN's,
// which shares a bit with the default yieldMark, and one that shares none.
var marks = map[uint16]uint32{8100: 0xca6c, 7999: 0x100}

// MarkScript has a node mark packets as Trips assume.
func MarkScript() string {
	var rules strings.Builder
	for port, mark := range marks {
		fmt.Fprintf(&rules, "th dport %d meta mark set %#x; ", port, mark)
	}
	return "nft 'table inet marks { chain in { type filter hook prerouting priority mangle; " + rules.String() + "}; }'"
}

// Case is one container's configuration.
type Case struct {
	// Settings are the keys of the ip-masq entry.
	Settings lab.Config
	// Args are the container's CNI_ARGS: its namespace and its requests.
	Args [][2]string
	// Policy is what Settings and Args mean.
	Policy policy.Policy

	// IPsec is set by the caller if the node has run IPsecCommands.
	IPsec bool

	clusterRoute, diverts, onIPTables bool
	// entries holds each snat entry as it is written.
	entries []lab.Config
	// edges are the addresses on both sides of each end of each range.
	edges []netip.Addr
}

// Draw returns a random case that uses every layer and every key that decides
// a source address.
func Draw(t *rapid.T) *Case { return draw(t, false) }

// DrawDiverting is Draw with snat entries that name a gateway or an interface too.
// The node needs a link to the gateway, and default routes by its second uplink.
func DrawDiverting(t *rapid.T) *Case { return draw(t, true) }

// The addresses on the link between a node and its gateway.
const SenderAddress, GatewayAddress = "10.1.1.2", "10.1.1.3"

// gatewaySources holds each gateway's fixed addresses. Both are on the one node.
var gatewaySources = map[string][2]string{"a": {"192.0.2.21", "2001:db8:1::21"}, "b": {"192.0.2.22", "2001:db8:1::22"}}

func draw(t *rapid.T, diverts bool) *Case {
	c := &Case{Settings: lab.Config{}, Policy: policy.Default(), clusterRoute: rapid.Bool().Draw(t, "cluster route"), diverts: diverts}
	if diverts {
		gateway := func(name string) lab.Config {
			return lab.Config{"name": name, "from": SenderAddress, "nodes": lab.Config{"address": GatewayAddress, "to": gatewaySources[name]}}
		}
		c.Settings["gateways"] = []lab.Config{gateway("a"), gateway("b")}
	}
	c.Args = [][2]string{{"K8S_POD_NAMESPACE", "billing"}}
	c.Policy.Network = c.drawLists(t, c.Settings)
	networkSNAT := c.drawSNAT(t, c.Settings, policy.NetworkLayer)
	c.drawSwitches(t)
	workloadSNAT := c.drawWorkloads(t)
	c.Policy.SNAT = slices.Concat(c.drawRequest(t), workloadSNAT, networkSNAT)
	return c
}

// Serve says that another program masquerades the node's containers.
func (c *Case) Serve() {
	if c.Policy.Auto {
		c.Policy.Served, c.Policy.Masquerade = true, false
	}
}

// Run adds a container with this case to a node.
func (c *Case) Run(node *lab.Node, backend lab.Backend, id string) (*lab.Container, lab.Network, error) {
	ipam := lab.HostLocal(subnetV4, subnetV6)
	if c.clusterRoute {
		ipam["routes"] = []lab.Config{{"dst": clusterRange}, {"dst": "0.0.0.0/0"}, {"dst": "::/0"}}
	}
	c.onIPTables = backend.Name != lab.Nftables.Name
	bridge := lab.Bridge("cni0")
	bridge["ipam"] = ipam
	network := lab.NewNetwork("pods", bridge, backend.Plugin(c.Settings.JSON()))
	container, err := node.NewContainer(id)
	if err != nil {
		return nil, network, err
	}
	container.Args = append(container.Args, c.Args...)
	return container, network, container.Add(network)
}

// Trip is a flow to try, and what policy.Decide says of it.
type Trip struct {
	Flow     lab.Flow
	Decision policy.Decision
	// Alone is the decision that takes effect on a node with no other NAT rules,
	// and Source is what a listener then sees.
	Alone  policy.Decision
	Source string
}

// DrawTrip returns a random flow from a container that Run made.
func (c *Case) DrawTrip(t *rapid.T, from *lab.Container) Trip {
	to := drawAddress(t)
	if len(c.edges) > 0 && rapid.Bool().Draw(t, "at an edge") {
		to = rapid.SampledFrom(c.edges).Draw(t, "edge")
	}
	port, protocol := rapid.SampledFrom(Ports).Draw(t, "port"), drawProtocol(t)

	own, node, second, behindSecond := from.V4(), lab.NodeV4, lab.SecondV4, lab.BehindSecondV4
	if to.Is6() {
		own, node, second, behindSecond = from.V6(), lab.NodeV6, lab.SecondV6, lab.BehindSecondV6
	}
	flow := policy.Flow{Source: netip.MustParseAddr(own), Destination: to, Protocol: protocols[protocol], Port: port, Mark: marks[port], OutInterface: lab.Uplink}
	flow.IPsec = c.IPsec && port == ipsecPort
	if netip.MustParsePrefix(behindSecond).Contains(to) {
		flow.OutInterface, node = lab.SecondUplink, second
	}
	container := policy.Container{Addresses: []netip.Prefix{netip.MustParsePrefix(from.V4() + "/24"), netip.MustParsePrefix(from.V6() + "/64")}}
	container.OneOfPool = c.onIPTables
	if c.clusterRoute {
		container.Routes = []netip.Prefix{netip.MustParsePrefix(clusterRange)}
	}

	trip := Trip{Flow: lab.Flow{Protocol: protocol, To: netip.AddrPortFrom(to, port).String()}, Decision: c.Policy.Decide(container, flow)}
	trip.Alone = trip.Decision
	if trip.Decision.Otherwise != nil {
		trip.Alone = *trip.Decision.Otherwise
	}
	switch trip.Alone.Verdict {
	case policy.Masquerade:
		trip.Source = node
	case policy.FixedSource:
		trip.Source = trip.Alone.To.String()
	case policy.Gateway:
		trip.Source = gatewaySources[trip.Alone.Gateway][to.BitLen()/128]
	case policy.Keep, policy.Yield:
		trip.Source = own
	}
	return trip
}

// String shows the case as a user would write it.
func (c *Case) String() string {
	return fmt.Sprintf("settings %s, CNI_ARGS %v, cluster route %t", c.Settings.JSON(), c.Args, c.clusterRoute)
}

var protocols = map[string]policy.Protocol{lab.TCP: policy.TCP, lab.UDP: policy.UDP}

func drawProtocol(t *rapid.T) string {
	return rapid.SampledFrom([]string{lab.TCP, lab.UDP}).Draw(t, "protocol")
}

func sometimes(t *rapid.T, what string) bool { return rapid.IntRange(0, 3).Draw(t, what) == 3 }

func drawAddress(t *rapid.T) netip.Addr {
	address := rapid.SampledFrom(areas).Draw(t, "area").Addr()
	for range rapid.IntRange(0, 63).Draw(t, "offset") {
		address = address.Next()
	}
	return address
}

func (c *Case) drawPrefix(t *rapid.T) netip.Prefix {
	address := drawAddress(t)
	bits := address.BitLen() - rapid.IntRange(0, 6).Draw(t, "host bits")
	if sometimes(t, "wide") {
		bits = rapid.SampledFrom([]int{0, 8, 12, 16}).Draw(t, "bits")
	}
	prefix := netip.PrefixFrom(address, bits).Masked()
	first, last := prefix.Addr(), netipx.PrefixLastIP(prefix)
	for _, edge := range []netip.Addr{first.Prev(), first, last, last.Next()} {
		if slices.ContainsFunc(areas, func(area netip.Prefix) bool { return area.Contains(edge) }) {
			c.edges = append(c.edges, edge)
		}
	}
	return prefix
}

// drawLists draws one layer's two lists, and writes them into settings.
func (c *Case) drawLists(t *rapid.T, settings lab.Config) policy.Lists {
	var lists policy.Lists
	written := map[string][]string{}
	for _, prefix := range rapid.SliceOfNDistinct(rapid.Custom(c.drawPrefix), 0, 8, rapid.ID).Draw(t, "ranges") {
		key, list := "nonMasqueradeCIDRs", &lists.Keep
		if rapid.Bool().Draw(t, "masqueraded") {
			key, list = "masqueradeCIDRs", &lists.Masquerade
		}
		*list = append(*list, policy.Range{Prefix: prefix})
		written[key] = append(written[key], prefix.String())
	}
	for key, items := range written {
		settings[key] = items
	}
	return lists
}

func (c *Case) drawSNAT(t *rapid.T, settings lab.Config, layer policy.Layer) []policy.SNAT {
	var entries []policy.SNAT
	var written []lab.Config
	for range rapid.IntRange(0, 2).Draw(t, "snat entries") {
		to := rapid.SampledFrom([]string{lab.SpareV4, "192.0.2.10", lab.SpareV6, "2001:db8:1::10"}).Draw(t, "to")
		entry, text := policy.SNAT{To: netip.MustParseAddr(to), Layer: layer}, lab.Config{"to": to}
		if c.diverts {
			switch way := rapid.SampledFrom([]string{"a", "b", lab.SecondUplink, ""}).Draw(t, "way out"); way {
			case "":
			case lab.SecondUplink:
				entry.Interface, text["interface"] = way, way
			default:
				entry, text = policy.SNAT{Gateway: way, Layer: layer}, lab.Config{"gateway": way}
			}
		}
		drawPool(t, &entry, text)
		c.entries = append(c.entries, text)
		for range rapid.IntRange(0, 3).Draw(t, "destinations") {
			if prefix := c.drawPrefix(t); entry.Gateway != "" || prefix.Addr().Is4() == entry.To.Is4() {
				entry.Destinations = append(entry.Destinations, prefix)
				text["destinations"] = entry.Destinations
			}
		}
		if rapid.Bool().Draw(t, "by protocol") {
			protocol := drawProtocol(t)
			entry.Protocol, text["protocol"] = protocols[protocol], protocol
			if rapid.Bool().Draw(t, "by port") {
				entry.Ports, text["ports"] = []policy.PortRange{{First: 22, Last: 22}, {First: 8000, Last: 8100}}, []any{22, "8000-8100"}
			}
		}
		entries, written = append(entries, entry), append(written, text)
		settings["snat"] = written
	}
	return entries
}

func (c *Case) drawSwitches(t *rapid.T) {
	flags := map[string]*bool{"masquerade": &c.Policy.Masquerade, "masqLinkLocal": &c.Policy.MasqLinkLocal, "enableIPv6": &c.Policy.EnableIPv6}
	for _, key := range slices.Sorted(maps.Keys(flags)) {
		if sometimes(t, key) {
			*flags[key] = !*flags[key]
			c.Settings[key] = *flags[key]
		}
	}
	if sometimes(t, "auto") {
		c.Policy.Auto, c.Policy.Masquerade, c.Settings["masquerade"] = true, true, "auto"
	}
	if sometimes(t, "randomFully") {
		c.Policy.RandomFully, c.Settings["randomFully"] = policy.RandomOff, false
	}
	if sometimes(t, "toPorts") {
		c.Policy.ToPorts = []policy.PortRange{{First: 2000, Last: 2999}, {First: 5000, Last: 7999}}
		c.Settings["toPorts"] = "2000-2999,5000-7999"
	}
	if sometimes(t, "masqueradeInterfaces") {
		choices := [][]string{{"eth0"}, {"ens*"}, {"eth", "ens1"}, {"e*"}}
		if c.diverts {
			choices = choices[1:] // an entry's interface must be among them
		}
		c.Policy.Interfaces = rapid.SampledFrom(choices).Draw(t, "interfaces")
		c.Settings["masqueradeInterfaces"] = c.Policy.Interfaces
	}
	if sometimes(t, "yieldMark") {
		c.Policy.YieldMark = rapid.SampledFrom([]uint32{0, 0x100, 0xffffffff}).Draw(t, "bits")
		if c.diverts {
			c.Policy.YieldMark &^= 0x103f // gatewayMark's
		}
		c.Settings["yieldMark"] = c.Policy.YieldMark
	}
	if sometimes(t, "dropInvalid") {
		c.Policy.DropInvalid, c.Settings["dropInvalid"] = false, false
	}
}

// drawWorkloads writes up to two entries, of which the first that matches counts.
func (c *Case) drawWorkloads(t *rapid.T) (snat []policy.SNAT) {
	var workloads []lab.Config
	matched := false
	for range rapid.IntRange(0, 2).Draw(t, "workloads") {
		pattern := rapid.SampledFrom([]string{"billing", "bill*", "shop"}).Draw(t, "match")
		workload := lab.Config{"match": lab.Config{"K8S_POD_NAMESPACE": pattern}}
		lists, entries := c.drawLists(t, workload), c.drawSNAT(t, workload, policy.WorkloadLayer)
		if pattern != "shop" && !matched {
			c.Policy.Workload, snat, matched = lists, entries, true
		}
		workloads = append(workloads, workload)
		c.Settings["workloads"] = workloads
	}
	return snat
}

func (c *Case) drawRequest(t *rapid.T) []policy.SNAT {
	if !rapid.Bool().Draw(t, "request") {
		return nil
	}
	all := []string{"0.0.0.0/0", "::/0"}
	c.Settings["allowRequests"] = lab.Config{"nonMasqueradeCIDRs": all, "masqueradeCIDRs": all, "snatTo": []string{"192.0.2.0/24"}}
	written := lab.Config{}
	c.Policy.Request = c.drawLists(t, written)
	for _, names := range [][2]string{{"nonMasqueradeCIDRs", "IP_MASQ_NON_MASQUERADE_CIDRS"}, {"masqueradeCIDRs", "IP_MASQ_MASQUERADE_CIDRS"}} {
		if items, ok := written[names[0]].([]string); ok {
			c.Args = append(c.Args, [2]string{names[1], strings.Join(items, ",")})
		}
	}
	if !sometimes(t, "snatTo") {
		return nil
	}
	if c.diverts && rapid.Bool().Draw(t, "a gateway instead") {
		c.Settings["allowRequests"].(lab.Config)["gateways"] = "b"
		c.Args = append(c.Args, [2]string{"IP_MASQ_GATEWAY", "b"})
		return []policy.SNAT{{Gateway: "b", Layer: policy.RequestLayer}}
	}
	const to = "192.0.2.11"
	c.Args = append(c.Args, [2]string{"IP_MASQ_SNAT_TO", to})
	return []policy.SNAT{{To: netip.MustParseAddr(to), Layer: policy.RequestLayer}}
}
