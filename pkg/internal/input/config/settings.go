// Package config reads what users write: the conflist entry, policy files and
// containers' requests. Past it, every value is typed and valid.
package config

import (
	"iter"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

const (
	// DefaultDataDir holds the node's records unless dataDir says otherwise.
	DefaultDataDir = "/var/lib/cni/ip-masq"
	// DefaultConfigPath holds the policy files unless configPaths says otherwise.
	DefaultConfigPath = "/etc/cni/ip-masq.d"

	auto              = "auto"
	defaultFlowLogMiB = 256
)

// Settings is one network's configuration: the defaults, then the conflist
// entry, then the policy files.
type Settings struct {
	// Backend and Comments hold the documented words; "auto" by default.
	Backend, Comments string
	Guard             Guard
	Sweep             bool
	ResyncInterval    time.Duration
	LogFile           string
	LogLevel          slog.Level
	FlowLog           string
	FlowLogMiB        int
	ConfigPaths       []string
	// Files lists the policy files in force.
	Files []FileSummary

	// Base is the policy of a container with no workload and no request.
	Base          policy.Policy
	Workloads     []Workload
	AllowRequests Allowance
	Egress        egress.Settings
	// Resolvers are trusted to teach the addresses of hosts, beside the node's own.
	Resolvers []netip.Addr

	// AlwaysServed is set on an engine's network under masquerade: auto.
	AlwaysServed bool
	// NamesExemptions is set by a top-level nonMasqueradeCIDRs, even with no items.
	NamesExemptions bool
	// NamesDropInvalid is set if dropInvalid is written, and not just the default.
	NamesDropInvalid bool
	// NamesCluster is set if a list has kubernetes-pods or kubernetes-nodes. Its
	// ranges are then fit for use only after WithRanges, which Policy calls.
	NamesCluster bool
	expanded     map[*ClusterRanges]*Settings
	flaws        []Error
}

// Merge lays files over entry. With wrapped, the defaults are those that make
// the bridge wrapper behave like bridge's own ipMasq.
func Merge(entry, files *Source, wrapped bool) (*Settings, []Warning) {
	s := &Settings{
		Backend:          last(entry.Backend, files.Backend).Or(auto),
		Comments:         last(entry.Comments, files.Comments).Or(auto),
		Guard:            last(entry.Guard, files.Guard).Or(GuardAuto),
		NamesExemptions:  entry.NamesExemptions || files.NamesExemptions,
		NamesDropInvalid: entry.DropInvalid.Set || files.DropInvalid.Set,
		Sweep:            last(entry.Sweep, files.Sweep).Or(true),
		ResyncInterval:   last(entry.ResyncInterval, files.ResyncInterval).Or(time.Minute),
		LogFile:          last(entry.LogFile, files.LogFile).Value,
		LogLevel:         last(entry.LogLevel, files.LogLevel).Or(slog.LevelInfo),
		FlowLog:          last(entry.FlowLog, files.FlowLog).Value,
		FlowLogMiB:       last(entry.FlowLogMiB, files.FlowLogMiB).Or(defaultFlowLogMiB),
		ConfigPaths:      entry.ConfigPaths.Or([]string{DefaultConfigPath}),
		Files:            files.Files,
		flaws:            join(entry.Flaws, files.Flaws),
		Base:             basePolicy(entry, files, wrapped),
		Workloads:        join(entry.Workloads, files.Workloads),
		AllowRequests:    entry.AllowRequests.joined(files.AllowRequests),
		NamesCluster:     entry.NamesCluster || files.NamesCluster,
		Resolvers:        join(entry.Resolvers, files.Resolvers),
		Egress:           mergeEgress(entry, files),
	}
	s.AlwaysServed = entry.Engine && s.Base.Auto
	s.Base.Fleet = gatewayAddresses(s.Egress.Gateways)
	s.Egress.Room = s.roomForSelected()
	warnings := join(entry.Warnings, files.Warnings)
	if files.AgentFile != "" && !s.NamesExemptions {
		warnings = append(warnings, Warning{
			Origin:  policy.Origin{File: files.AgentFile},
			Message: "no nonMasqueradeCIDRs: ip-masq-agent would have assumed rfc1918, and ip-masq assumes none; write nonMasqueradeCIDRs: [rfc1918] or []",
		})
	}
	return s, warnings
}

func basePolicy(entry, files *Source, wrapped bool) policy.Policy {
	p := policy.Default()
	p.Network = joinLists(entry.Lists, files.Lists)
	p.Masquerade = last(entry.Masquerade, files.Masquerade).Or(p.Masquerade)
	p.Auto, p.MasqueradeOrigin = entry.MasqueradeAuto, entry.MasqueradeOrigin
	if files.Masquerade.Set {
		p.Auto, p.MasqueradeOrigin = files.MasqueradeAuto, files.MasqueradeOrigin
	}
	p.MasqLinkLocal = either(entry.MasqLinkLocal, files.MasqLinkLocal).Or(wrapped)
	p.MasqLinkLocalIPv6 = either(entry.MasqLinkLocalIPv6, files.MasqLinkLocalIPv6).Value
	p.EnableIPv6 = last(entry.EnableIPv6, files.EnableIPv6).Or(p.EnableIPv6)
	if wrapped {
		p.RandomFully = policy.RandomOffByDefault
	}
	p.RandomFully = random(last(entry.RandomFully, files.RandomFully), p.RandomFully)
	p.ToPorts = last(entry.ToPorts, files.ToPorts).Value
	p.SNAT = join(entry.SNAT, files.SNAT)
	if interfaces := join(entry.Interfaces, files.Interfaces); !slices.Contains(interfaces, "*") {
		p.Interfaces = interfaces
	}
	p.DropInvalid = last(entry.DropInvalid, files.DropInvalid).Or(p.DropInvalid)
	p.YieldMark = last(entry.YieldMark, files.YieldMark).Or(p.YieldMark)
	return p
}

func last[T any](earlier, later Option[T]) Option[T] {
	if later.Set {
		return later
	}
	return earlier
}

func either(a, b Option[bool]) Option[bool] {
	return Option[bool]{Value: a.Value || b.Value, Set: a.Set || b.Set}
}

func random(setting Option[bool], fallback policy.Random) policy.Random {
	switch {
	case !setting.Set:
		return fallback
	case setting.Value:
		return policy.RandomOn
	}
	return policy.RandomOff
}

// Policy returns c's policy, or an error if c asks for more than allowRequests
// allows. The result shares its slices with s, so neither may be changed.
func (s *Settings) Policy(c Container) (policy.Policy, error) {
	s = s.WithRanges(c.Ranges)
	p, allowed := s.Base, s.AllowRequests
	if w := s.Workload(c); w != nil {
		allowed = allowed.joined(w.AllowRequests)
		p.Workload = w.Lists
		p.SNAT = join(w.SNAT, p.SNAT)
		p.RandomFully = random(w.RandomFully, p.RandomFully)
	}
	if err := allowed.check(c.Request); err != nil {
		return policy.Policy{}, err
	}
	p.Request = c.Ranges.inLists(c.Request.lists())
	p.SNAT = join(c.Request.snat(), p.SNAT)
	p.Fleet = c.Ranges.inFleet(&p)
	if c.RepliesDropped {
		p.Request.Keep, p.Workload.Keep, p.Network.Keep = nil, nil, nil
	}
	if p.Auto {
		p.Served = c.Served || s.AlwaysServed
		p.Masquerade, p.Pods = !p.Served, c.Ranges.podList()
	}
	return p, nil
}

// Auto reports whether masquerade is auto, and so depends on what the node does with a test packet.
func (s *Settings) Auto() bool { return s.Base.Auto && !s.AlwaysServed }

// NeedsRanges reports whether the cluster's ranges can matter to c. Under auto the
// pods' are part of the built-in layer, which on a served network only snat could take.
func (s *Settings) NeedsRanges(c Container) bool {
	if s.NamesCluster || s.sparesNodes(c) {
		return true
	}
	if !s.Auto() {
		return false
	}
	hasSNAT := func(w Workload) bool { return len(w.SNAT) > 0 }
	return !c.Served || len(s.Base.SNAT) > 0 || slices.ContainsFunc(s.Workloads, hasSNAT) || len(c.Request.snat()) > 0
}

// Guards reports whether guardAddresses is on. Under auto it is wherever one
// container's address can be worth more than another's.
func (s *Settings) Guards() bool {
	if s.Guard != GuardAuto {
		return s.Guard == GuardOn
	}
	return len(s.Base.SNAT) > 0 || len(s.Workloads) > 0 || !s.AllowRequests.isEmpty() || s.FlowLog != ""
}

// RequestableUplinks returns the entry that each item of allowRequests.interfaces would give.
func (s *Settings) RequestableUplinks() (entries []policy.SNAT) {
	all := slices.Clone(s.AllowRequests.Interfaces)
	for _, w := range s.Workloads {
		all = append(all, w.AllowRequests.Interfaces...)
	}
	for _, allowed := range all {
		entries = append(entries, policy.SNAT{Interface: allowed.Name, Layer: policy.RequestLayer, Origin: allowed.Origin})
	}
	return entries
}

// SNATEntries yields the network's entries, and then each workload's.
func (s *Settings) SNATEntries() iter.Seq[policy.SNAT] {
	all := slices.Clone(s.Base.SNAT)
	for _, w := range s.Workloads {
		all = append(all, w.SNAT...)
	}
	return slices.Values(all)
}
