package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"ip-masq/pkg/policy"
)

// Value is one setting, or one item of a list, as a policy file would have it.
type Value struct {
	Key  string `json:"key"`
	Text string `json:"value"`
	From From   `json:"from"`
	// Origin is set for FromFile.
	policy.Origin
}

// From is the kind of place that a value has.
type From string

// A policy that was stored without Source.Written has values FromUnknownFile.
const (
	FromDefault     From = "default"
	FromConflist    From = ConflistOrigin
	FromFile        From = "file"
	FromUnknownFile From = "unknown file"
)

// Values lists what Merge makes of an entry and its files. A key that is unset
// and has no default is left out.
func Values(entry, files *Source, wrapped bool) []Value {
	s, _ := Merge(entry, files, wrapped)
	l := valueList{written: map[string][]policy.Origin{}}
	for _, w := range files.Written {
		l.written[w.Key] = append(l.written[w.Key], w.Origin)
	}
	if files.Masquerade.Set {
		l.written["masquerade"] = []policy.Origin{files.MasqueradeOrigin}
	}
	p, show := s.Base, strconv.FormatBool
	l.lists("", p.Network)
	l.single("masquerade", showMasquerade(p), entry.Masquerade.Set && !entry.Engine, files.Masquerade.Set)
	l.single("masqLinkLocal", show(p.MasqLinkLocal), entry.MasqLinkLocal.Set, files.MasqLinkLocal.Set && !entry.MasqLinkLocal.Value)
	l.single("masqLinkLocalIPv6", show(p.MasqLinkLocalIPv6), entry.MasqLinkLocalIPv6.Set, files.MasqLinkLocalIPv6.Set && !entry.MasqLinkLocalIPv6.Value)
	l.single("enableIPv6", show(p.EnableIPv6), entry.EnableIPv6.Set, files.EnableIPv6.Set)
	l.single("randomFully", showRandom(p.RandomFully), entry.RandomFully.Set, files.RandomFully.Set)
	l.single("toPorts", showPorts(p.ToPorts), entry.ToPorts.Set, files.ToPorts.Set)
	l.snat("", p.SNAT)
	l.joined(keyResolvers, showAddresses(entry.Resolvers), showAddresses(files.Resolvers))
	l.joined("masqueradeInterfaces", entry.Interfaces, files.Interfaces)
	l.single("dropInvalid", show(p.DropInvalid), entry.DropInvalid.Set, files.DropInvalid.Set)
	l.single("guardAddresses", string(s.Guard), entry.Guard.Set, files.Guard.Set)
	for i, w := range s.Workloads {
		l.workload(fmt.Sprintf("workloads[%d].", i), w, i < len(entry.Workloads))
	}
	l.allowance("", "", entry.AllowRequests, files.AllowRequests)
	for _, g := range s.Egress.Gateways {
		l.add(keyGateways, showGateway(g), g.Origin)
	}
	l.single("gatewayPort", strconv.Itoa(int(s.Egress.Port)), entry.GatewayPort.Set, files.GatewayPort.Set)
	l.single("gatewayMark", fmt.Sprintf("%#x", s.Egress.Mask), entry.GatewayMark.Set, files.GatewayMark.Set)
	l.single(keyConfigPaths, showList(s.ConfigPaths), entry.ConfigPaths.Set, false)
	l.single("backend", s.Backend, entry.Backend.Set, files.Backend.Set)
	l.single("comments", s.Comments, entry.Comments.Set, files.Comments.Set)
	l.single("yieldMark", fmt.Sprintf("%#x", p.YieldMark), entry.YieldMark.Set, files.YieldMark.Set)
	l.single("sweep", show(s.Sweep), entry.Sweep.Set, files.Sweep.Set)
	l.single("resyncInterval", s.ResyncInterval.String(), entry.ResyncInterval.Set, files.ResyncInterval.Set)
	l.single("dataDir", entry.DataDir.Or(DefaultDataDir), entry.DataDir.Set, false)
	l.single("logFile", s.LogFile, entry.LogFile.Set, files.LogFile.Set)
	l.single("logLevel", strings.ToLower(s.LogLevel.String()), entry.LogLevel.Set, files.LogLevel.Set)
	l.single("flowLog", s.FlowLog, entry.FlowLog.Set, files.FlowLog.Set)
	l.single("flowLogMiB", strconv.Itoa(s.FlowLogMiB), entry.FlowLogMiB.Set, files.FlowLogMiB.Set)
	return l.values
}

type valueList struct {
	values []Value
	// written holds the places, by key, that are not used yet.
	written map[string][]policy.Origin
}

func (l *valueList) add(key, text string, at policy.Origin) {
	v := Value{Key: key, Text: text}
	switch at.File {
	case ConflistOrigin:
		v.From = FromConflist
	case "":
		v.From = FromUnknownFile
	default:
		v.From, v.Origin = FromFile, at
	}
	l.values = append(l.values, v)
}

// next returns the place of a key's next value in the conflist or the files.
func (l *valueList) next(key string, inEntry bool) (at policy.Origin) {
	if inEntry {
		return policy.Origin{File: ConflistOrigin}
	}
	if places := l.written[key]; len(places) > 0 {
		at, l.written[key] = places[0], places[1:]
	}
	return at
}

// single is for a key of which the last value counts.
func (l *valueList) single(key, text string, inEntry, inFiles bool) {
	if inEntry || inFiles {
		l.written[key] = l.written[key][max(len(l.written[key])-1, 0):]
		l.add(key, cmp.Or(text, "[]"), l.next(key, !inFiles))
	} else if text != "" {
		l.values = append(l.values, Value{Key: key, Text: text, From: FromDefault})
	}
}

func (l *valueList) joined(key string, inEntry, inFiles []string) {
	for i, item := range join(inEntry, inFiles) {
		l.add(key, item, l.next(key, i < len(inEntry)))
	}
}

func (l *valueList) lists(parent string, lists policy.Lists) {
	for _, r := range lists.Keep {
		l.add(parent+keyKeep, showRange(r.Prefix), r.Origin)
	}
	for _, r := range lists.Masquerade {
		l.add(parent+keyMasquerade, showRange(r.Prefix), r.Origin)
	}
}

func (l *valueList) snat(parent string, entries []policy.SNAT) {
	protocols := map[policy.Protocol]string{policy.TCP: "tcp", policy.UDP: "udp", policy.SCTP: "sctp"}
	for _, e := range entries {
		text := "{to: " + e.To.String()
		if e.Pool.IsPlural() {
			text = "{to: " + showSources(e.Pool.Addresses, e.Pool.Rotates)
		}
		switch {
		case e.Gateway != "":
			text = "{gateway: " + e.Gateway
		case !e.To.IsValid():
			text = "{interface: " + e.Interface
		case e.Interface != "":
			text += ", interface: " + e.Interface
		}
		if len(e.Destinations) > 0 {
			text += ", destinations: " + showList(showPrefixes(e.Destinations))
		}
		if len(e.Hosts) > 0 {
			text += ", hosts: " + showHosts(e.Hosts)
		}
		if e.Protocol != 0 {
			text += ", protocol: " + protocols[e.Protocol]
		}
		if len(e.Ports) > 0 {
			text += ", ports: " + showPorts(e.Ports)
		}
		l.add(parent+"snat", text+"}", e.Origin)
	}
}

// allowance lists under parent the values that were written under writtenUnder.
func (l *valueList) allowance(parent, writtenUnder string, inEntry, inFiles Allowance) {
	list := func(key string, inEntry, inFiles []netip.Prefix) {
		for i, prefix := range join(inEntry, inFiles) {
			l.add(parent+"allowRequests."+key, showRange(prefix), l.next(writtenUnder+"allowRequests."+key, i < len(inEntry)))
		}
	}
	list(keyKeep, inEntry.Keep, inFiles.Keep)
	list(keyMasquerade, inEntry.Masquerade, inFiles.Masquerade)
	list(keySNATTo, inEntry.SNATTo, inFiles.SNATTo)
	for _, allowed := range join(inEntry.Gateways, inFiles.Gateways) {
		l.add(parent+"allowRequests."+keyGateways, allowed.Name, allowed.Origin)
	}
	for _, allowed := range join(inEntry.Interfaces, inFiles.Interfaces) {
		l.add(parent+"allowRequests."+keyInterfaces, allowed.Name, allowed.Origin)
	}
}

func (l *valueList) workload(parent string, w Workload, inEntry bool) {
	var conditions []string
	for _, c := range w.Match {
		conditions = append(conditions, c.Key+": "+showTexts(c.Globs))
	}
	if len(conditions) > 0 || len(w.Selectors) == 0 {
		l.add(parent+"match", "{"+strings.Join(conditions, ", ")+"}", w.Origin)
	}
	for _, s := range w.Selectors {
		l.add(parent+s.Of.Key(), s.Requirements.String(), s.Origin)
	}
	l.lists(parent, w.Lists)
	l.snat(parent, w.SNAT)
	if w.RandomFully.Set {
		l.add(parent+"randomFully", strconv.FormatBool(w.RandomFully.Value), l.next("workloads.randomFully", inEntry))
	}
	if inEntry {
		l.allowance(parent, "workloads.", w.AllowRequests, Allowance{})
	} else {
		l.allowance(parent, "workloads.", Allowance{}, w.AllowRequests)
	}
}

// showTexts leaves a lone one out of a list.
func showTexts(texts []string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = strconv.Quote(text)
	}
	if len(quoted) == 1 {
		return quoted[0]
	}
	return showList(quoted)
}

func showList(items []string) string { return "[" + strings.Join(items, ", ") + "]" }

func showPrefixes(prefixes []netip.Prefix) (items []string) {
	for _, prefix := range prefixes {
		items = append(items, showRange(prefix))
	}
	return items
}

func showPorts(ranges []policy.PortRange) string {
	if len(ranges) == 0 {
		return ""
	}
	items := make([]string, len(ranges))
	for i, r := range ranges {
		if items[i] = strconv.Itoa(int(r.First)); r.Last != r.First {
			items[i] += "-" + strconv.Itoa(int(r.Last))
		}
	}
	return showList(items)
}

func showMasquerade(p policy.Policy) string {
	if p.Auto {
		return auto
	}
	return strconv.FormatBool(p.Masquerade)
}

func showRandom(r policy.Random) string {
	if r == policy.RandomIfSupported {
		return "on where supported"
	}
	return strconv.FormatBool(r == policy.RandomOn)
}
