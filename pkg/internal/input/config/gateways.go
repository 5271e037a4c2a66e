package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

const (
	keyGateway  = "gateway"
	keyGateways = "gateways"

	// Each of from's ranges is kept in the node's state, which every ADD reads.
	maxFromRanges = 1_000
)

var (
	gatewayKeys     = []string{"name", "from", "nodes", keyNodeSelector, keyFloating, "check"}
	gatewayNodeKeys = []string{"address", "to", keySticky}
)

func (r *reader) readGateway(item field) error {
	g := egress.Gateway{Origin: r.At(item.node)}
	var name Option[string]
	var check Option[netip.AddrPort]
	var hasNodes, hasFrom bool
	err := r.eachKey(item, gatewayKeys, func(key string, f field) error {
		switch key {
		case "name":
			return readValue(r, f, &name, parseGatewayName)
		case "check":
			return readValue(r, f, &check, parseCheck)
		case "from":
			hasFrom = true
			return r.readFrom(f, &g)
		case keyNodeSelector:
			return r.readGatewaySelector(f, &g)
		case keyFloating:
			return r.readFloating(f, &g)
		}
		hasNodes = true
		return r.eachItem(f, func(node field) error { return r.readGatewayNode(node, &g) })
	})
	g.Name, g.Check = name.Value, check.Value
	g.FromNodes = g.FromNodes || g.Selector != "" && !hasFrom
	switch {
	case err != nil:
		return err
	case !name.Set:
		return invalid(g.Origin, item.key+" has no name", "add one, as in name: fixed")
	case hasNodes && g.Selector != "":
		return invalid(g.Origin, item.key+" has both nodes and nodeSelector", "keep one: the selector stands in place of the list")
	case len(g.From) == 0 && !g.FromNodes:
		return invalid(g.Origin, item.key+".from is empty", "list the addresses of the nodes that may use it, as in from: [10.1.0.0/16]")
	case len(g.Nodes) == 0 && g.Floats() && hasNodes:
		return invalid(g.Origin, item.key+".nodes is empty", "list those that may hold the floating address, or leave the key out so that any may")
	case len(g.Nodes) == 0 && !g.Floats() && g.Selector == "":
		return invalid(g.Origin, item.key+" has no nodes", "list them, as in nodes: [{address: 10.2.1.2, to: 203.0.113.1}], or on Kubernetes give a nodeSelector")
	}
	// The order in the file must not matter.
	slices.SortFunc(g.Nodes, func(a, b egress.Node) int { return a.Address.Compare(b.Address) })
	r.source.Gateways = append(r.source.Gateways, g)
	return nil
}

func (r *reader) readFrom(f field, g *egress.Gateway) error {
	err := r.eachWord(f, func(item field, word string) error {
		prefixes, hadHostBits, err := parseRange(word)
		switch g.From = append(g.From, prefixes...); {
		case err != nil:
			return err
		case slices.Contains(prefixes, podsStandIn):
			return errors.New("use kubernetes-nodes: a sender has its node's address, not a pod's")
		case len(prefixes) == 0 || prefixes[0].Addr().Is6() && prefixes[0] != nodesStandIn:
			return errors.New("use an IPv4 range such as 10.1.0.0/16: the tunnel runs between the nodes' IPv4 addresses")
		case len(g.From) > maxFromRanges:
			return fmt.Errorf("use at most %d ranges: join neighbours into wider ones", maxFromRanges)
		case hadHostBits:
			r.warn(r.At(item.node), fmt.Sprintf("%s %q has host bits set, and is read as %s", item.key, word, prefixes[0]))
		}
		return nil
	})
	g.FromNodes = slices.Contains(g.From, nodesStandIn)
	g.From = slices.DeleteFunc(g.From, isStandIn)
	return err
}

func (r *reader) readGatewayNode(item field, g *egress.Gateway) error {
	var node egress.Node
	var address Option[netip.Addr]
	var to sources
	err := r.eachKey(item, gatewayNodeKeys, func(key string, f field) error {
		switch key {
		case "address":
			return readValue(r, f, &address, parseNodeAddress)
		case keySticky:
			return readValue(r, f, &to.sticky, parseBool)
		}
		return r.readNodeSources(f, &to)
	})
	node.Address, node.To, node.Rotates = address.Value, to.addresses, r.rotates(item, &to)
	switch at := r.At(item.node); {
	case err != nil:
		return err
	case !address.Set:
		return invalid(at, item.key+" has no address", "give the one by which the other nodes reach it, as in address: 10.2.1.2")
	case slices.ContainsFunc(g.Nodes, func(other egress.Node) bool { return other.Address == node.Address }):
		return invalid(at, fmt.Sprintf("%s: the address %s is given twice", item.key, node.Address), "list each node once, with all its fixed addresses in its \"to\"")
	case len(g.Nodes) == egress.MaxSlots:
		return invalid(at, fmt.Sprintf("%s: more than %d nodes", item.key, egress.MaxSlots), "use fewer")
	}
	g.Nodes = append(g.Nodes, node)
	return nil
}

// parseGatewayName takes any letter case, as keys are taken.
func parseGatewayName(text string) (string, error) {
	const longest = 63
	name := strings.ToLower(text)
	if name == "" || len(name) > longest || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_.-") != "" {
		return "", errors.New("use a name such as fixed: at most 63 letters, digits and _.-")
	}
	return name, nil
}

func parseNodeAddress(text string) (netip.Addr, error) {
	addr, err := parseSourceAddress(text)
	if err != nil || !addr.Is4() {
		return netip.Addr{}, errors.New("use the node's IPv4 address, such as 10.2.1.2")
	}
	return addr, nil
}

func parseCheck(text string) (netip.AddrPort, error) {
	to, err := netip.ParseAddrPort(text)
	if err != nil || to.Port() == 0 || !to.Addr().IsGlobalUnicast() || to.Addr().Is4In6() || to.Addr().Zone() != "" {
		return netip.AddrPort{}, errors.New("use an address and a TCP port, such as 198.51.100.7:443; names are not looked up")
	}
	return to, nil
}

func parseUplink(text string) (string, error) {
	name, err := parseInterface(text)
	if err != nil || strings.HasSuffix(name, "*") {
		return "", errors.New("use one interface's whole name, such as eth1: at most 15 letters, digits and _.-")
	}
	return name, nil
}

func parseGatewayPort(text string) (uint16, error) {
	ports, err := parsePortRange(text)
	if err != nil || ports.First != ports.Last {
		return 0, errors.New("use one UDP port from 1 to 65535")
	}
	return ports.First, nil
}

func parseGatewayMark(text string) (egress.Mask, error) {
	mask, err := ParseMark(text)
	if err != nil || egress.Mask(mask).Slots() == 0 {
		return 0, errors.New(`use a 32-bit mask of two bits or more, such as "0x103f"`)
	}
	return egress.Mask(mask), nil
}

func mergeEgress(entry, files *Source) egress.Settings {
	return egress.Settings{
		Gateways: join(entry.Gateways, files.Gateways),
		Port:     last(entry.GatewayPort, files.GatewayPort).Or(egress.DefaultPort),
		Mask:     last(entry.GatewayMark, files.GatewayMark).Or(egress.DefaultMask),
	}
}

// gatewayAddresses returns those by which the gateways' nodes are reached, and their fixed ones.
func gatewayAddresses(gateways []egress.Gateway) (ranges []policy.Range) {
	for _, g := range gateways {
		addrs := slices.Clone(g.Floating)
		for _, node := range g.Nodes {
			addrs = append(append(addrs, node.Address), node.To...)
		}
		for _, addr := range addrs {
			ranges = append(ranges, policy.Range{Prefix: netip.PrefixFrom(addr, addr.BitLen()), Origin: g.Origin})
		}
	}
	return ranges
}

// checkEgress finds what is wrong between gateways and the keys that refer to them.
func checkEgress(s *Settings) error {
	slots, at, err := checkGateways(s.Egress.Gateways)
	if err == nil {
		err = checkFloating(s.Egress.Gateways)
	}
	if err != nil {
		return err
	}
	uplinks := map[string]bool{}
	for _, entry := range append(slices.Collect(s.SNATEntries()), s.RequestableUplinks()...) {
		switch {
		case entry.Gateway != "" && s.Egress.Gateway(entry.Gateway) == nil:
			return s.unknownGateway(entry.Origin, "snat", entry.Gateway)
		case entry.Interface == "":
		case !s.Base.MasqueradesOn(entry.Interface):
			return invalid(entry.Origin, "snat's interface "+quote(entry.Interface)+" is not in masqueradeInterfaces", "add it there")
		default:
			uplinks[entry.Interface], at = true, entry.Origin
		}
	}
	for _, allowed := range s.allowedGateways() {
		if s.Egress.Gateway(allowed.Name) == nil {
			return s.unknownGateway(allowed.Origin, "allowRequests.gateways", allowed.Name)
		}
	}
	switch mask := s.Egress.Mask; {
	case slots+len(uplinks) > mask.Slots():
		return invalid(at, fmt.Sprintf("the gateways, their nodes and snat's interfaces need %d marks, and gatewayMark %#x has %d", slots+len(uplinks), mask, mask.Slots()),
			fmt.Sprintf("give gatewayMark more bits, for up to %d marks, or use fewer", egress.MaxSlots))
	case slots+len(uplinks) > 0 && uint32(mask)&s.Base.YieldMark != 0:
		return invalid(at, fmt.Sprintf("gatewayMark %#x shares bits with yieldMark %#x", mask, s.Base.YieldMark), "change one of them")
	}
	return nil
}

// checkGateways returns the marks that they need, and the place of the last one.
func checkGateways(gateways []egress.Gateway) (slots int, at policy.Origin, err error) {
	named, tunnels := map[string]policy.Origin{}, map[uint32]netip.Addr{}
	for _, g := range gateways {
		if first, twice := named[g.Name]; twice {
			return 0, at, invalid(g.Origin, fmt.Sprintf("the gateway %s is given twice (first at %s)", quote(g.Name), Place(first)), "give it once, with all its nodes")
		}
		named[g.Name], at = g.Origin, g.Origin
		slots += marksOf(&g)
		if slots > egress.MaxSlots {
			continue // that is refused in any case
		}
		for _, node := range g.Exits() {
			if other, taken := tunnels[g.VNI(node)]; taken {
				return 0, at, invalid(at, fmt.Sprintf("the tunnels to %s and %s happen to get the same number", other, node.Address), "rename the gateway "+quote(g.Name))
			}
			tunnels[g.VNI(node)] = node.Address
		}
	}
	return slots, at, nil
}

func (s *Settings) unknownGateway(at policy.Origin, key, name string) error {
	var known []string
	for _, g := range s.Egress.Gateways {
		known = append(known, g.Name)
	}
	remedy := "define it under gateways; if another file does, check their folder as a whole"
	if len(known) > 0 {
		remedy = "use one of " + strings.Join(known[:min(len(known), 10)], ", ") + ", or " + remedy
	}
	return invalid(at, key+" names the unknown gateway "+quote(name), remedy)
}

// AllowedGateway is an item of allowRequests.gateways.
type AllowedGateway struct {
	Name   string
	Origin policy.Origin
}

func (r *reader) readAllowedGateways(f field, allowed *[]AllowedGateway) error {
	return r.eachWord(f, func(item field, word string) error {
		name, err := parseGatewayName(word)
		*allowed = append(*allowed, AllowedGateway{name, r.At(item.node)})
		return err
	})
}

func (a Allowance) allowsGateway(name string) bool {
	return slices.ContainsFunc(a.Gateways, func(allowed AllowedGateway) bool { return allowed.Name == name })
}

func (s *Settings) allowedGateways() []AllowedGateway {
	all := slices.Clone(s.AllowRequests.Gateways)
	for _, w := range s.Workloads {
		all = append(all, w.AllowRequests.Gateways...)
	}
	return all
}

// Senders returns policies that together send to a gateway all that some
// container under these settings could. Each has only that gateway's entries.
func (s *Settings) Senders(gateway string) []policy.Policy {
	var senders []policy.Policy
	add := func(p policy.Policy, allowed Allowance) {
		p.SNAT = slices.DeleteFunc(slices.Clone(p.SNAT), func(entry policy.SNAT) bool { return entry.Gateway != gateway })
		if allowed.allowsGateway(gateway) {
			p.SNAT = append(p.SNAT, policy.SNAT{Gateway: gateway})
		}
		p.Request = Request{Masquerade: allowed.Masquerade}.lists()
		if len(p.SNAT) > 0 {
			senders = append(senders, withEveryHost(p))
		}
	}
	add(s.Base, s.AllowRequests)
	for _, w := range s.Workloads {
		p := s.Base
		p.Workload, p.SNAT = w.Lists, join(w.SNAT, p.SNAT)
		// Any other sends no more than the network's own policy.
		if len(w.Lists.Masquerade)+len(w.AllowRequests.Masquerade)+len(w.AllowRequests.Gateways) > 0 ||
			slices.ContainsFunc(w.SNAT, func(entry policy.SNAT) bool { return entry.Gateway == gateway }) {
			add(p, s.AllowRequests.joined(w.AllowRequests))
		}
	}
	return senders
}

func showGateway(g egress.Gateway) string {
	var nodes []string
	for _, n := range g.Nodes {
		text := "{address: " + n.Address.String()
		if len(n.To) > 0 {
			text += ", to: " + showSources(n.To, n.Rotates)
		}
		nodes = append(nodes, text+"}")
	}
	text := fmt.Sprintf("{name: %s, from: %s", g.Name, showFrom(&g))
	if g.Selector != "" {
		text += ", nodeSelector: " + g.Selector
	}
	if len(nodes) > 0 {
		text += ", nodes: " + showList(nodes)
	}
	if g.Floats() {
		text += ", floating: " + showSources(g.Floating, false)
	}
	if g.Check.IsValid() {
		text += ", check: " + g.Check.String()
	}
	return text + "}"
}
