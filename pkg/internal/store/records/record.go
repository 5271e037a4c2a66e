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
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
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
	// Dead is set by a DEL that could not finish.
	Dead bool `json:"dead,omitempty"`

	Addresses []netip.Prefix `json:"addresses"`
	Routes    []netip.Prefix `json:"routes,omitempty"`
	// Lost holds those addresses that have since gone to another container.
	Lost     []netip.Addr `json:"lost,omitempty"`
	HostLink links.Link   `json:"hostLink,omitzero"`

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
	// Adopted is set if the container was running before it got our rules.
	Adopted  bool       `json:"adopted,omitempty"`
	LogFile  string     `json:"logFile,omitempty"`
	LogLevel slog.Level `json:"logLevel,omitempty"`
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

// Subject returns the attachment as the decision sees it.
func (r *Record) Subject() policy.Container {
	return policy.Container{Addresses: r.Addresses, Routes: r.Routes}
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
	var places []backend.RuleSet
	for _, addr := range r.Addrs() {
		if place := backend.RuleSetOf(r.Backend, plan.FamilyOf(addr)); !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	return places
}

// Death returns what in the record shows that its container is gone, or "".
func (r *Record) Death(bootID string) string {
	switch {
	case r.BootID != bootID:
		return "its record is from an earlier boot"
	case r.Dead:
		return "its DEL has been called"
	case len(r.Lost) > 0 && len(r.Owned()) == 0:
		return "its address " + r.Lost[0].String() + " was given to another container"
	case r.HostLink.Gone():
		return "its link " + r.HostLink.Name + " no longer exists"
	}
	return ""
}
