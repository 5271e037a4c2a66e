// Package records is what the node keeps on disk: a record for each
// attachment, an index by address, the mapping file, and the boot's state.
//
// Nothing is synced to disk. What a power cut can tear belongs to an earlier
// boot, and is never put back into the kernel.
package records

import (
	"encoding/json"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/policy"
)

// Version is the format of records, the mapping file and the state.
const Version = 1

// Record is all that is needed to make an attachment's rules again.
type Record struct {
	Version int `json:"version"`
	names.Attachment
	BootID string    `json:"bootID"`
	Added  time.Time `json:"added"`
	// NetNS is the inode of the namespace in which the container was added or adopted.
	NetNS uint64 `json:"netns,omitempty"`
	// Dead is set by a DEL that could not finish.
	Dead bool `json:"dead,omitempty"`

	Addresses []netip.Prefix `json:"addresses"`
	Routes    []netip.Prefix `json:"routes,omitempty"`
	// Lost holds those addresses that have since gone to another container.
	Lost     []netip.Addr `json:"lost,omitempty"`
	HostLink links.Link   `json:"hostLink,omitzero"`
	// AwaitsLink is set while the runtime makes the interface whose rules these are.
	AwaitsLink bool `json:"awaitsLink,omitempty"`
	// Unlinked is when the runtime began to remove the interface, ahead of its DEL.
	Unlinked time.Time `json:"unlinked,omitzero"`
	// Relay names the node's link to a user-space network stack, if that is its only way out.
	Relay string `json:"relay,omitempty"`
	// Shares is set if a live container lost an address to this one, and is to have it back.
	Shares bool `json:"shares,omitempty"`
	// Follows is set if the same interface has its rules under another network's
	// name, as under Multus. The record takes them over if that one goes first.
	Follows bool `json:"follows,omitempty"`
	// HostPorts is set if the ADD had port mappings.
	HostPorts bool `json:"hostPorts,omitempty"`

	Backend     backend.Name    `json:"backend"`
	IPv4Missing backend.Missing `json:"ipv4Lacks,omitzero"`
	IPv6Missing backend.Missing `json:"ipv6Lacks,omitzero"`
	Layout      plan.Layout     `json:"layout,omitempty"`

	// Revision names the stored conflist entry and policy files.
	Revision string `json:"revision"`
	// Entry is a spare copy of the conflist entry, unless that is long.
	Entry     json.RawMessage  `json:"entry,omitempty"`
	Container config.Container `json:"container,omitzero"`
	Wrapped   bool             `json:"wrapped,omitempty"`
	// Unnamed is set while the container is known only by its lease.
	Unnamed *Unnamed `json:"unnamed,omitempty"`
	// Adopted is set if the container was running before it got our rules.
	Adopted  bool       `json:"adopted,omitempty"`
	LogFile  string     `json:"logFile,omitempty"`
	LogLevel slog.Level `json:"logLevel,omitempty"`
}

// Of returns a record with only an attachment's names and its interface.
func Of(a names.Attachment, i cniresult.Interface) *Record {
	return &Record{Attachment: a, Addresses: i.Addresses, Routes: i.Routes, HostLink: i.HostLink}
}

// Unnamed says how to learn the names of a container that was adopted before its ADD had ended.
type Unnamed struct {
	// Note is the file that libcni then writes.
	Note string `json:"note"`
	// Entry is our entry with its capabilities, which say what of the note is for us.
	Entry json.RawMessage `json:"entry"`
}

// Addrs returns every address that the attachment was given.
func (r *Record) Addrs() []netip.Addr {
	addrs := make([]netip.Addr, len(r.Addresses))
	for i, prefix := range r.Addresses {
		addrs[i] = prefix.Addr()
	}
	return addrs
}

// Owned returns the addresses that are still the attachment's.
func (r *Record) Owned() []netip.Addr {
	return slices.DeleteFunc(r.Addrs(), func(addr netip.Addr) bool { return slices.Contains(r.Lost, addr) })
}

// IsInFlux reports whether the runtime is making or removing the interface, and has not been at it
// for longer than that can take. Meanwhile neither a missing link nor a vacant address shows a death.
func (r *Record) IsInFlux() bool {
	isRecent := func(t time.Time) bool { return time.Since(t).Abs() < 3*time.Minute }
	return r.AwaitsLink && isRecent(r.Added) || isRecent(r.Unlinked)
}

// IsAliasOf reports whether both are one interface, under two networks' names.
func (r *Record) IsAliasOf(other *Record) bool {
	sorted := func(r *Record) []netip.Addr { return slices.SortedFunc(slices.Values(r.Addrs()), netip.Addr.Compare) }
	return r.Network != other.Network && r.ContainerID == other.ContainerID && r.IfName == other.IfName && slices.Equal(sorted(r), sorted(other))
}

// Follower returns the record of r's interface under another network's name. It
// has r's policy, and for now none of its addresses.
func (r *Record) Follower(network string, wrapped bool) *Record {
	follower := *r
	follower.Network, follower.Follows, follower.Lost = network, true, r.Addrs()
	if follower.Wrapped != wrapped {
		follower.Wrapped, follower.Entry = wrapped, nil
	}
	return &follower
}

// Subject returns the attachment as the decision sees it.
func (r *Record) Subject() policy.Container {
	return policy.Container{Addresses: r.Addresses, Routes: r.Routes, Relay: r.Relay, OneOfPool: r.Backend != backend.NFTables}
}

// Missing returns what the rules of a family do without.
func (r *Record) Missing(f plan.Family) *backend.Missing {
	if f == plan.IPv4 {
		return &r.IPv4Missing
	}
	return &r.IPv6Missing
}

// Untagged reports whether any of the attachment's rules carry no comment.
func (r *Record) Untagged() bool { return r.IPv4Missing.Comments || r.IPv6Missing.Comments }

// RuleSets returns where the attachment may have rules.
func (r *Record) RuleSets() []backend.RuleSet {
	return slices.DeleteFunc(backend.RuleSets(), func(set backend.RuleSet) bool {
		return !slices.ContainsFunc(r.Addresses, func(own netip.Prefix) bool { return r.Uses(set, plan.FamilyOf(own.Addr())) })
	})
}

// Uses reports whether the rules of a family are in a rule set, in whole or in part.
func (r *Record) Uses(set backend.RuleSet, f plan.Family) bool {
	return set == backend.RuleSetOf(r.Backend, f) || set.Backend == backend.NFTables && r.Missing(f).Native
}

// IsCurrent is false while the rules are an earlier release's.
func (r *Record) IsCurrent() bool { return r.Layout >= plan.CurrentLayout }

// Log returns where changes to the attachment are logged.
func (r *Record) Log() logging.Destination {
	return logging.Destination{File: r.LogFile, Level: r.LogLevel}
}
