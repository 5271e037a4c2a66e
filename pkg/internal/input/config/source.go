package config

import (
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

// Source is what a conflist entry, or a set of policy files, says. Unlike
// Settings it holds no defaults, so sources can be laid over each other.
type Source struct {
	// Files lists the policy files that were read, in order.
	Files    []FileSummary
	Warnings []Warning
	// Flaws holds those of Settings.Flaws that only the reading can find.
	Flaws []Error

	Lists         policy.Lists
	SNAT          []policy.SNAT
	Resolvers     []netip.Addr
	Interfaces    []string
	Workloads     []Workload
	AllowRequests Allowance
	Gateways      []egress.Gateway

	Masquerade        Option[bool]
	MasqueradeAuto    bool
	MasqueradeOrigin  policy.Origin
	MasqLinkLocal     Option[bool]
	MasqLinkLocalIPv6 Option[bool]
	EnableIPv6        Option[bool]
	RandomFully       Option[bool]
	DropInvalid       Option[bool]
	Guard             Option[Guard]
	Sweep             Option[bool]
	ToPorts           Option[[]policy.PortRange]
	YieldMark         Option[uint32]
	Backend           Option[string]
	Comments          Option[string]
	ResyncInterval    Option[time.Duration]
	DataDir           Option[string]
	LogFile           Option[string]
	LogLevel          Option[slog.Level]
	FlowLog           Option[string]
	FlowLogMiB        Option[int]
	GatewayPort       Option[uint16]
	GatewayMark       Option[egress.Mask]
	ConfigPaths       Option[[]string]

	// Written places, in the order of reading, the files' values that have no Origin of their own.
	Written []Written

	// NamesExemptions is set by the key nonMasqueradeCIDRs, even with no items.
	NamesExemptions bool
	// NamesCluster is set if any list has kubernetes-pods or kubernetes-nodes.
	NamesCluster bool
	// Engine is set for EngineEntry.
	Engine bool
	// AgentFile is the first file with a key that ip-masq-agent has too.
	AgentFile string
	// Bytes, Ranges and Hosts count toward the limits.
	Bytes, Ranges, Hosts int
}

// FileSummary names a policy file and says what it held.
type FileSummary struct {
	Name  string
	Empty bool
	Keys  []KeyCount
}

// Written is where a key, such as workloads.randomFully, got one value.
type Written struct {
	Key    string
	Origin policy.Origin
}

// Option is a value that a source may leave unsaid.
type Option[T any] struct {
	Value T
	Set   bool
}

func some[T any](value T) Option[T] { return Option[T]{Value: value, Set: true} }

// Or returns the value if it is set, else fallback.
func (o Option[T]) Or(fallback T) T {
	if o.Set {
		return o.Value
	}
	return fallback
}

// Guard is the guardAddresses setting.
type Guard string

// Its values.
const (
	GuardAuto Guard = auto
	GuardOn   Guard = "true"
	GuardOff  Guard = "false"
)

// Allowance is allowRequests: the ranges within which a container may ask.
type Allowance struct {
	Keep, Masquerade, SNATTo []netip.Prefix
	Gateways                 []AllowedGateway
	Interfaces               []AllowedInterface
}

// AllowedInterface is an item of allowRequests.interfaces.
type AllowedInterface struct {
	Name   string
	Origin policy.Origin
}

func (a Allowance) isEmpty() bool {
	return len(a.Keep)+len(a.Masquerade)+len(a.SNATTo)+len(a.Gateways)+len(a.Interfaces) == 0
}

func (a Allowance) joined(b Allowance) Allowance {
	return Allowance{
		Keep: join(a.Keep, b.Keep), Masquerade: join(a.Masquerade, b.Masquerade), SNATTo: join(a.SNATTo, b.SNATTo),
		Gateways: join(a.Gateways, b.Gateways), Interfaces: join(a.Interfaces, b.Interfaces),
	}
}

// CheckTogether reports what is wrong only in the sum of an entry and its files.
func CheckTogether(entry, files *Source) error {
	var at policy.Origin
	if len(files.Files) > 0 {
		at.File = files.Files[len(files.Files)-1].Name
	}
	switch {
	case entry.Bytes+files.Bytes > MaxBytes:
		return tooLarge(at)
	case entry.Ranges+files.Ranges > maxRanges:
		return tooManyRanges(at)
	case entry.Hosts+files.Hosts > maxHosts:
		return tooManyHosts(at)
	}
	if err := checkSize(entry, files); err != nil {
		return err
	}
	merged, _ := Merge(entry, files, false)
	if err := checkEgress(merged); err != nil {
		return err
	}
	return checkDisjoint(merged.Base.Network)
}

func checkDisjoint(lists policy.Lists) error {
	if len(lists.Keep) == 0 || len(lists.Masquerade) == 0 {
		return nil
	}
	masqueraded := make(map[netip.Prefix]policy.Origin, len(lists.Masquerade))
	for _, r := range lists.Masquerade {
		masqueraded[r.Prefix] = r.Origin
	}
	for _, r := range lists.Keep {
		if other, both := masqueraded[r.Prefix]; both {
			message := fmt.Sprintf("%s is in both %s and %s (%s)", showRange(r.Prefix), keyKeep, keyMasquerade, Place(other))
			return invalid(r.Origin, message, "remove it from one list, or make one of the two narrower")
		}
	}
	return nil
}

func joinLists(a, b policy.Lists) policy.Lists {
	return policy.Lists{Keep: join(a.Keep, b.Keep), Masquerade: join(a.Masquerade, b.Masquerade)}
}

// join copies only when it has to, as the lists may be long.
func join[T any](a, b []T) []T {
	switch {
	case len(a) == 0:
		return slices.Clip(b)
	case len(b) == 0:
		return slices.Clip(a)
	}
	return slices.Concat(a, b)
}
