package backend

import (
	"net/netip"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// Plugin names the maker of a Claim. ptp's ipMasq makes the same rules as bridge's.
type Plugin string

// The plugins whose traces are known.
const (
	Ours      Plugin = "ip-masq"
	Bridge    Plugin = "bridge"
	Portmap   Plugin = "portmap"
	Firewall  Plugin = "firewall"
	HostLocal Plugin = "host-local"
)

// OthersReader is the part of Others that a sweep gathers its evidence by.
type OthersReader interface {
	// Read returns what it could, and an error for each rule set that it could not.
	Read() (Traces, []error)
	// Unparsed names the tables that Read had no need of, and could not have read.
	Unparsed() []error
}

// Others is the per-container rules of the reference plugins, in every rule set.
// A claim can be changed only through the value that has read it.
type Others interface {
	OthersReader
	// QuickRead is a quicker Read, whose claims cannot be removed. Of an iptables
	// chain's owner it may give only the chain. It updates the cache, and reads the
	// chain named fresh whatever that says.
	QuickRead(cache *PortCache, fresh string) ([]Claim, error)
	// RuleHandles notes those of portmap's and firewall's shared chains, where the kernel numbers its rules.
	// With them the wrapper's ADD need not run iptables-save and read every stored call.
	RuleHandles() []HandleRange
	// NotReloaded reports whether they prove that there has been no reload since.
	NotReloaded([]HandleRange) bool
	// Remove deletes just the rules that were read for these claims, and each
	// chain that no claim needs afterwards. It flushes none.
	Remove([]Claim) error
	// RemoveForwards is Remove, but leaves each chain with its jumps and hairpin rules for CompletePorts.
	RemoveForwards([]Claim) error
	// CompletePorts adds the rules that portmap has skipped in a container's chain, if that exists.
	CompletePorts(chain string, to netip.Addr, ports []HostPort) error
	// PutBack undoes Remove.
	PutBack([]Claim) error
	// Admits reports whether the firewall plugin's rules let an address through.
	Admits(netip.Addr) (bool, error)
	// Masquerade gives a container the rules that bridge's ipMasq would make.
	Masquerade(names.Attachment, []netip.Prefix) error
}

// SkipsPorts returns the rule set in which portmap can take a returning ID's old rule for its new one, and so add none.
func SkipsPorts() RuleSet { return RuleSetOf(IPTablesLegacy, plan.IPv6) }

// HandleRange holds the handles of a chain's table, and of its rules at one time.
type HandleRange struct {
	Chain  string `json:"chain"`
	Table  uint64 `json:"table"`
	Oldest uint64 `json:"oldest"`
	Newest uint64 `json:"newest"`
}

// Traces is what containers have in other plugins' rules.
type Traces struct {
	Claims []Claim
	// Orphans are their chains that name no address, so Addr is zero.
	Orphans []Claim
}

// Claim is the rules by which one container names one address. portmap has one
// for each of its ports.
type Claim struct {
	Plugin  Plugin
	RuleSet RuleSet
	// Object is the container's own chain in iptables, and a table in nftables.
	Object string
	// Owner holds the names that the rules give.
	Owner names.Attachment
	// IDIsCut is set if Owner has only the start of the ID.
	IDIsCut bool
	Addr    netip.Addr
	Port    HostPort
	// Unhooked is set if no packet can reach the rules.
	Unhooked bool
	// Empty is set for an orphan that has no rule, and that nothing jumps to.
	Empty bool
	// Ref is for Others to find the rules by.
	Ref int
}

// HostPort is a port of the node that leads to a port of a container.
type HostPort struct {
	Protocol policy.Protocol `json:"protocol"`
	// Addr is zero or unspecified for each of the node's addresses.
	Addr          netip.Addr `json:"address,omitzero"`
	Port          uint16     `json:"port"`
	ContainerPort uint16     `json:"containerPort"`
}

// MayName reports whether the rules give this ID, or as much of it as they have room for.
func (c Claim) MayName(id string) bool {
	return c.Owner.ContainerID == id || c.IDIsCut && c.Owner.ContainerID != "" && strings.HasPrefix(id, c.Owner.ContainerID)
}

// Clashes reports whether both claims would take the same packets.
func (c Claim) Clashes(other Claim) bool {
	a, b := c.Port, other.Port
	return a.Port != 0 && a.Port == b.Port && a.Protocol == b.Protocol && c.Addr.Is4() == other.Addr.Is4() &&
		(a.onAnyAddress() || b.onAnyAddress() || a.Addr == b.Addr)
}

func (p HostPort) onAnyAddress() bool { return !p.Addr.IsValid() || p.Addr.IsUnspecified() }

// LeadsLike reports whether both lead from the same port to the same port.
func (p HostPort) LeadsLike(other HostPort) bool {
	return p.Protocol == other.Protocol && p.Port == other.Port && p.ContainerPort == other.ContainerPort
}
