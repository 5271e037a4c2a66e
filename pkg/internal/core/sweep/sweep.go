// Package sweep finds what dead containers have left: it gathers evidence, and judges
// each claim by it. In doubt it keeps, and says why. It changes nothing itself.
package sweep

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Node is what a sweep reads.
type Node struct {
	*inventory.Inventory
	Kernel backend.Kernel
	Others backend.OthersReader
}

// Request says what to sweep, and what the caller knows for certain.
type Request struct {
	// Network is the one network to sweep, or "" for every one that uses ip-masq.
	Network string
	// Everywhere adds the networks that do not.
	Everywhere bool
	// OnlyOurs spares other plugins' rules in Network.
	OnlyOurs bool
	// Valid is GC's list, if HasValid.
	Valid    []names.Attachment
	HasValid bool
	// Only names one container: it is removed, and no other is looked at.
	Only   string
	Adding Adding
}

// Adding is the ADD that sweeps. Its record is stored already.
type Adding struct {
	Key names.Key
	// Replaced is the attachment's earlier record, or nil.
	Replaced *records.Record
	// Ports holds its port mappings, if KnowsPorts.
	Ports      []backend.HostPort
	KnowsPorts bool
	// Leases is host-local's store, if the caller knows it.
	Leases hostlocal.Store
}

// Finding is a removal with its proof, or a suspect and why it was kept.
type Finding struct {
	// Removed is also set in a dry run, for what would go.
	Removed     bool           `json:"removed"`
	Plugin      backend.Plugin `json:"plugin"`
	Network     string         `json:"network"`
	ContainerID string         `json:"containerID"`
	Object      string         `json:"object"`
	Addresses   []netip.Addr   `json:"addresses"`
	Reason      string         `json:"reason"`
}

// Judged is a claim and its verdict.
type Judged struct {
	backend.Claim
	Verdict
	// Holders counts the namespaces that hold its address.
	Holders int
}

// Report is what a sweep found.
type Report struct {
	Findings []Finding
	// Claims holds every claim that was judged, live ones too.
	Claims []Judged
	// Warnings name other programs' tables and stores that could not be read.
	Warnings []error
	// NoCensus says why there was none.
	NoCensus error
	Networks []Network
	// Decide judges host-local's leases by the same evidence, for as long as the lock is held.
	Decide func([]backend.Claim) []Judged
}

// Run gathers the evidence, and judges the claims that the request covers.
func Run(node Node, request Request) (*Sweep, error) {
	s, err := gather(node, request)
	if err != nil {
		return nil, err
	}
	s.judged = s.judge()
	return s, nil
}

// Report gives the verdicts as they stand. The error names those of our rule sets that could not be read.
func (s *Sweep) Report() (Report, error) {
	report := Report{
		Findings: s.findings(s.judged), Claims: s.judged, Warnings: s.warnings,
		NoCensus: s.evidence.Census.Fault, Networks: s.evidence.Networks, Decide: s.decide,
	}
	if s.evidence.Adding.Key == "" && !s.evidence.OnlyOurs {
		report.Warnings = append(report.Warnings, s.node.Others.Unparsed()...)
	}
	return report, s.unread
}

// findings has a line for each object and fate, and for ours one for each attachment.
func (s *Sweep) findings(claims []Judged) []Finding {
	type line struct {
		plugin     backend.Plugin
		object, id string
		dead       bool
	}
	var findings []Finding
	lines := map[line]int{}
	for _, c := range claims {
		if c.Reason == "" {
			continue
		}
		l := line{c.Plugin, s.describe(c.Claim), c.Owner.ContainerID, c.Dead}
		i, met := lines[l]
		if !met {
			i, lines[l] = len(findings), len(findings)
			findings = append(findings, Finding{c.Dead, c.Plugin, c.Owner.Network, l.id, l.object, []netip.Addr{}, c.Reason})
		}
		if c.Addr.IsValid() {
			findings[i].Addresses = appendNew(findings[i].Addresses, c.Addr)
		}
	}
	return findings
}

func (s *Sweep) describe(c backend.Claim) string {
	if c.Plugin != backend.Ours {
		return fmt.Sprintf("%s (%s)", c.Object, c.RuleSet)
	}
	var parts []string
	o := s.ours[names.Key(c.Object)]
	for _, set := range o.sets {
		parts = append(parts, set.String())
	}
	if o.hasRecord {
		parts = append(parts, "record")
	}
	return fmt.Sprintf("%s (%s)", c.Object, strings.Join(parts, ", "))
}

// inScope reports whether the request covers a claim. An ADD also takes on what
// another network has on its container's addresses and ports.
func (s *Sweep) inScope(c backend.Claim, adding []backend.Claim) bool {
	var owners []string
	for _, n := range s.evidence.Networks {
		if n.mayOwn(c) {
			owners = append(owners, n.Name)
		}
	}
	spared := slices.ContainsFunc(owners, func(name string) bool { return s.settings(name).OnlyOurs })
	switch request := s.evidence.Request; {
	case spared && c.Plugin != backend.Ours && request.Only == "":
		return false
	case request.Everywhere:
		return true
	case request.Network == "":
		return len(owners) == 0 && c.Empty || slices.ContainsFunc(owners, func(name string) bool { return s.settings(name).UsesUs })
	case slices.Equal(owners, []string{request.Network}):
		return true
	}
	return slices.ContainsFunc(adding, func(a backend.Claim) bool { return a.Addr == c.Addr || a.Clashes(c) })
}
