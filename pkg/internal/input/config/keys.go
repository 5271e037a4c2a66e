package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/policy"
)

// ParserRevision is part of each stored revision's name. Raise it whenever the
// same input comes to be read differently, so that stored results are not reused.
const ParserRevision = 8

const (
	keyKeep        = "nonMasqueradeCIDRs"
	keyMasquerade  = "masqueradeCIDRs"
	keySNATTo      = "snatTo"
	keyInterface   = "interface"
	keyInterfaces  = "interfaces"
	keyConfigPaths = "configPaths"

	// wholeDocument stands for the top level where a message needs a key.
	wholeDocument = "the document"
)

// A test keeps these equal to the JSON Schema and the reference page.
var (
	topKeys = []string{
		keyKeep, keyMasquerade, "masquerade", "masqLinkLocal", "masqLinkLocalIPv6", "enableIPv6",
		"randomFully", "toPorts", "snat", keyResolvers, "masqueradeInterfaces", "dropInvalid", "guardAddresses", "workloads",
		"allowRequests", keyGateways, "gatewayPort", "gatewayMark", keyConfigPaths, "backend", "comments", "yieldMark", "sweep",
		"resyncInterval", "cidrLimit", "dataDir", "logFile", "logLevel", "flowLog", "flowLogMiB",
	}
	snatKeys      = []string{"to", keySticky, keyGateway, keyInterface, "destinations", keyHosts, "protocol", "ports"}
	allowanceKeys = []string{keyKeep, keyMasquerade, keySNATTo, keyGateways, keyInterfaces}
	workloadKeys  = []string{"match", Pod.Key(), Namespace.Key(), Node.Key(), keyKeep, keyMasquerade, "snat", "randomFully", "allowRequests"}
)

func (r *reader) readSettings(tree *yaml.Node) error {
	return r.eachKey(field{key: wholeDocument, node: tree}, topKeys, func(name string, f field) error {
		switch name {
		case "masqLinkLocal", "masqLinkLocalIPv6", "resyncInterval", "cidrLimit":
			if r.source.AgentFile == "" {
				r.source.AgentFile = r.File
			}
		case "dataDir", keyConfigPaths:
			if !r.inConflist {
				return invalid(r.At(f.keyNode), name+" cannot be set in a policy file", "move it to the conflist")
			}
		}
		return r.readSetting(name, f)
	})
}

func (r *reader) readSetting(name string, f field) error {
	s := &r.source
	switch name {
	case keyKeep:
		s.NamesExemptions = true
		return r.readRanges(f, &s.Lists.Keep)
	case keyMasquerade:
		return r.readRanges(f, &s.Lists.Masquerade)
	case "masquerade":
		return r.readMasquerade(f)
	case "masqLinkLocal":
		return r.readSwitch(f, &s.MasqLinkLocal)
	case "masqLinkLocalIPv6":
		return r.readSwitch(f, &s.MasqLinkLocalIPv6)
	case "enableIPv6":
		return readValue(r, f, &s.EnableIPv6, parseBool)
	case "randomFully":
		return readValue(r, f, &s.RandomFully, parseBool)
	case "toPorts":
		return r.readToPorts(f)
	case "snat":
		return r.readSNAT(f, policy.NetworkLayer, &s.SNAT)
	case keyResolvers:
		return r.readResolvers(f)
	case "masqueradeInterfaces":
		return r.eachWord(f, func(item field, word string) error {
			name, err := parseInterface(word)
			r.noteWritten(f.key, r.At(item.node))
			s.Interfaces = append(s.Interfaces, name)
			return err
		})
	case "dropInvalid":
		return readValue(r, f, &s.DropInvalid, parseBool)
	case "guardAddresses":
		return readValue(r, f, &s.Guard, parseGuard)
	case "workloads":
		return r.eachItem(f, r.readWorkload)
	case "allowRequests":
		return r.readAllowance(f, &s.AllowRequests)
	case keyConfigPaths:
		return r.readConfigPaths(f)
	case "backend":
		return readValue(r, f, &s.Backend, parseBackend)
	case "comments":
		return readValue(r, f, &s.Comments, parseComments)
	case "yieldMark":
		return readValue(r, f, &s.YieldMark, ParseMark)
	case "sweep":
		return readValue(r, f, &s.Sweep, parseBool)
	case "resyncInterval":
		return r.readInterval(f)
	case "dataDir":
		return r.readPath(f, &s.DataDir)
	case "logFile":
		return r.readPath(f, &s.LogFile)
	case "logLevel":
		return readValue(r, f, &s.LogLevel, parseLogLevel)
	case "flowLog":
		return r.readPath(f, &s.FlowLog)
	case "flowLogMiB":
		return readValue(r, f, &s.FlowLogMiB, parseMiB)
	case keyGateways:
		return r.eachItem(f, r.readGateway)
	case "gatewayPort":
		return readValue(r, f, &s.GatewayPort, parseGatewayPort)
	case "gatewayMark":
		return readValue(r, f, &s.GatewayMark, parseGatewayMark)
	}
	return nil // cidrLimit, which only ip-masq-agent needs
}

func (r *reader) readMasquerade(f field) error {
	var said Option[string]
	err := readValue(r, f, &said, parseAutoOrBool)
	if said.Set {
		s := &r.source
		s.Masquerade, s.MasqueradeAuto, s.MasqueradeOrigin = some(said.Value != "false"), said.Value == auto, r.At(f.keyNode)
	}
	return err
}

// readSwitch reads a setting that is true if any source says so.
func (r *reader) readSwitch(f field, option *Option[bool]) error {
	var said Option[bool]
	written := len(r.source.Written)
	err := readValue(r, f, &said, parseBool)
	if option.Value {
		r.source.Written = r.source.Written[:written] // the first true has decided
	}
	*option = either(*option, said)
	return err
}

// readInterval takes zero for the default: files written for ip-masq-agent have it.
func (r *reader) readInterval(f field) error {
	if interval, err := time.ParseDuration(strings.ToLower(f.text())); err == nil && interval == 0 {
		r.warn(r.At(f.node), f.key+" is zero, so the default is used")
		return nil
	}
	return readValue(r, f, &r.source.ResyncInterval, parseInterval)
}

// readPath takes "" for the default, as templates write an unset value.
func (r *reader) readPath(f field, option *Option[string]) error {
	if f.node.Kind == yaml.ScalarNode && f.text() == "" {
		return nil
	}
	return readValue(r, f, option, parsePath)
}

func (r *reader) readConfigPaths(f field) error {
	paths := &r.source.ConfigPaths
	paths.Set = !f.null()
	return r.eachItem(f, func(item field) error {
		var path Option[string]
		err := readValue(r, item, &path, parsePath)
		paths.Value = append(paths.Value, path.Value)
		return err
	})
}

func (r *reader) readRanges(f field, ranges *[]policy.Range) error {
	*ranges = slices.Grow(*ranges, min(len(f.node.Content), maxRanges))
	return r.eachWord(f, func(item field, word string) error {
		prefixes, hadHostBits, err := parseRange(word)
		if err != nil {
			return err
		}
		if hadHostBits {
			r.warn(r.At(item.node), fmt.Sprintf("%s %q has host bits set, and is read as %s", item.key, word, prefixes[0]))
		}
		for _, prefix := range prefixes {
			*ranges = append(*ranges, policy.Range{Prefix: prefix, Origin: r.At(item.node)})
			r.source.NamesCluster = r.source.NamesCluster || isStandIn(prefix)
		}
		r.source.Ranges += len(prefixes) - 1 // eachWord counts one
		return nil
	})
}

func (r *reader) readPrefixes(f field, prefixes *[]netip.Prefix) error {
	var ranges []policy.Range
	err := r.readRanges(f, &ranges)
	for _, item := range ranges {
		*prefixes = append(*prefixes, item.Prefix)
		r.noteWritten(f.key, item.Origin)
	}
	return err
}

func (r *reader) readPorts(f field) ([]policy.PortRange, error) {
	var ranges []policy.PortRange
	err := r.eachWord(f, func(_ field, word string) error {
		ports, err := parsePortRange(word)
		ranges = append(ranges, ports)
		return err
	})
	return joinPortRanges(ranges), err
}

func (r *reader) readToPorts(f field) error {
	ranges, err := r.readPorts(f)
	switch {
	case err != nil:
		return err
	case len(ranges) > maxToPorts:
		return invalid(r.At(f.node), fmt.Sprintf("toPorts has more than %d separate ranges", maxToPorts), "use fewer, wider ranges")
	case !f.null():
		r.source.ToPorts = some(ranges)
		r.noteWritten(f.key, r.At(f.keyNode))
	}
	return nil
}

func (r *reader) readAllowance(f field, allowed *Allowance) error {
	return r.eachKey(f, allowanceKeys, func(name string, f field) error {
		switch name {
		case keyKeep:
			return r.readPrefixes(f, &allowed.Keep)
		case keyMasquerade:
			return r.readPrefixes(f, &allowed.Masquerade)
		case keyGateways:
			return r.readAllowedGateways(f, &allowed.Gateways)
		case keyInterfaces:
			return r.readAllowedInterfaces(f, &allowed.Interfaces)
		}
		return r.readPrefixes(f, &allowed.SNATTo)
	})
}

func (r *reader) readAllowedInterfaces(f field, allowed *[]AllowedInterface) error {
	return r.eachWord(f, func(item field, word string) error {
		name, err := parseUplink(word)
		*allowed = append(*allowed, AllowedInterface{name, r.At(item.node)})
		return err
	})
}

func (r *reader) readSNAT(list field, layer policy.Layer, entries *[]policy.SNAT) error {
	return r.eachItem(list, func(item field) error {
		var to sources
		entry, err := r.readSNATEntry(item, &to)
		if err != nil {
			return err
		}
		entry.Layer, entry.Origin = layer, r.At(item.node)
		return r.addEntry(entries, item, entry, &to)
	})
}

func (r *reader) readSNATEntry(item field, to *sources) (policy.SNAT, error) {
	var (
		entry           policy.SNAT
		protocol        Option[policy.Protocol]
		gateway, uplink Option[string]
		hasHosts        bool
		empty           []field
	)
	err := r.eachKey(item, snatKeys, func(name string, f field) (err error) {
		count := r.source.Ranges
		switch name {
		case "to":
			return r.readEntrySources(f, to)
		case keySticky:
			return readValue(r, f, &to.sticky, parseBool)
		case keyGateway:
			return readValue(r, f, &gateway, parseGatewayName)
		case keyInterface:
			return readValue(r, f, &uplink, parseUplink)
		case "protocol":
			return readValue(r, f, &protocol, ParseProtocol)
		case keyHosts:
			hasHosts = true
			entry.Hosts, err = r.readHosts(f)
			return err
		case "destinations":
			err = r.readPrefixes(f, &entry.Destinations)
		case "ports":
			entry.Ports, err = r.readPorts(f)
		}
		if r.source.Ranges == count {
			empty = append(empty, f)
		}
		return err
	})
	for _, f := range empty {
		if name := f.key[len(item.key)+1:]; name == "ports" || len(entry.Hosts) == 0 {
			r.warn(r.At(f.keyNode), f.key+" is empty, so the entry matches all "+name)
		}
	}
	entry.Protocol, entry.Gateway, entry.Interface = protocol.Value, gateway.Value, uplink.Value
	switch at, hasTo := r.At(item.node), len(to.addresses) > 0; {
	case err != nil:
		return entry, err
	case gateway.Set && (hasTo || uplink.Set):
		return entry, invalid(at, item.key+` has "gateway" beside "to" or "interface"`, "keep one: a gateway's addresses are in the \"to\" of each of its nodes")
	case !hasTo && !gateway.Set && !uplink.Set:
		return entry, invalid(at, item.key+` has no "to"`, "give the source address, as in to: 192.0.2.9, or name a gateway or an interface")
	case len(entry.Ports) > 0 && !protocol.Set:
		return entry, invalid(at, item.key+" has ports but no protocol", "add protocol: tcp, udp or sctp")
	case hasHosts:
		return entry, checkHosts(at, item.key, entry)
	}
	return entry, nil
}

func (r *reader) readWorkload(item field) error {
	w := Workload{Origin: r.At(item.node)}
	hasMatch := false
	err := r.eachKey(item, workloadKeys, func(name string, f field) (err error) {
		switch name {
		case "match":
			hasMatch = !f.null()
			w.Match, err = r.readMatch(f)
			return err
		case Pod.Key(), Namespace.Key(), Node.Key():
			return r.readSelector(f, Object(strings.TrimSuffix(name, "Selector")), &w)
		case "allowRequests":
			return r.readAllowance(f, &w.AllowRequests)
		case keyKeep:
			return r.readRanges(f, &w.Lists.Keep)
		case keyMasquerade:
			return r.readRanges(f, &w.Lists.Masquerade)
		case "snat":
			return r.readSNAT(f, policy.WorkloadLayer, &w.SNAT)
		}
		return readValue(r, f, &w.RandomFully, parseBool)
	})
	if err != nil {
		return err
	}
	if !hasMatch && len(w.Selectors) == 0 {
		return invalid(w.Origin, item.key+" has no match", "add one, as in match: {K8S_POD_NAMESPACE: billing}, or a selector; match: {} takes every container")
	}
	r.source.Workloads = append(r.source.Workloads, w)
	return checkDisjoint(w.Lists)
}
