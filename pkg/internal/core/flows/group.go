package flows

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/policy"
)

// Group is one container's outdated connections to one far end.
type Group struct {
	Change
	config.Identity
	Connections []Connection `json:"connections"`
}

// Change is what a group's connections have in common.
type Change struct {
	names.Attachment
	// Destination is the one after DNAT, and it sees them as from SeenAs.
	Destination netip.Addr `json:"destination"`
	SeenAs      netip.Addr `json:"seenAs"`
	// Verdict is a new connection's. NewSeenAs is zero unless the policy fixes the source.
	Verdict   policy.Verdict `json:"verdict"`
	NewSeenAs netip.Addr     `json:"newSeenAs,omitzero"`
}

// Connection has its Source and Destination as the container sent them.
type Connection struct {
	Protocol         string         `json:"protocol"`
	Source           netip.AddrPort `json:"source"`
	Destination      netip.AddrPort `json:"destination"`
	TranslatedSource netip.AddrPort `json:"translatedSource"`
	// Closed is set if it has ended. It still shows that the container uses that destination.
	Closed bool `json:"closed,omitempty"`
}

func (g Group) String() string {
	who := names.ShortID(g.ContainerID)
	if name := g.Qualified(); name != "" {
		who = name + " (" + who + ")"
	}
	var fate string
	switch {
	case g.Verdict == policy.Gateway:
		fate = "sent by a gateway"
	case g.NewSeenAs == g.SeenAs || g.Verdict == policy.Masquerade && g.SeenAs != g.Connections[0].Source.Addr():
		fate = "masqueraded with another address or port"
	case g.NewSeenAs.IsValid():
		fate = "seen as " + g.NewSeenAs.String()
	case g.Verdict == policy.Masquerade:
		fate = "masqueraded"
	case g.Verdict == policy.FixedSource:
		fate = "given the next address of a pool"
	default:
		fate = "left to the node's other rules"
	}
	text := fmt.Sprintf("%s to %s: %d seen as %s; new ones are %s", who, g.Destination, len(g.Connections), g.SeenAs, fate)
	if open := g.open(); open < len(g.Connections) {
		text += fmt.Sprintf(" (%d open, %d closed)", open, len(g.Connections)-open)
	}
	return text
}

func (g Group) open() (count int) {
	for _, c := range g.Connections {
		if !c.Closed {
			count++
		}
	}
	return count
}

// Heading introduces a list of groups.
func Heading(groups []Group) string {
	open := 0
	for _, g := range groups {
		open += g.open()
	}
	return fmt.Sprintf("New connections to these destinations will have another source address. Open ones (%d) keep theirs unless they are flushed.", open)
}

// Summary tells of the groups in one line, for a log.
func Summary(groups []Group) string {
	lines := make([]string, len(groups))
	for i, g := range groups {
		lines[i] = "[" + g.String() + "]"
	}
	return Heading(groups) + " " + words.Summary(lines)
}

// Tally collects outdated flows into groups.
type Tally struct {
	owners Owners
	groups map[Change]*Group
}

// Tally returns an empty one.
func (owners Owners) Tally() *Tally { return &Tally{owners, map[Change]*Group{}} }

// Take keeps a flow if it is outdated, and reports whether it is.
func (t *Tally) Take(f conntrack.Flow) bool {
	own := f.Original.Source.Addr()
	o := t.owners[own]
	if o == nil {
		return false
	}
	now, outdated := o.judge(f)
	if !outdated {
		return false
	}
	change := Change{o.record.Attachment, f.Reply.Source.Addr(), f.Reply.Destination.Addr(), now.Verdict, now.To}
	if now.Verdict == policy.Keep {
		change.NewSeenAs = own
	}
	group := t.groups[change]
	if group == nil {
		group = &Group{Change: change, Identity: inventory.IdentityOf(o.record)}
		t.groups[change] = group
	}
	group.Connections = append(group.Connections, Connection{f.ProtocolName(), f.Original.Source, f.Original.Destination, f.Reply.Destination, f.Closed})
	return true
}

// Groups returns what was kept, in order.
func (t *Tally) Groups() []Group {
	groups := make([]Group, 0, len(t.groups))
	for _, group := range t.groups {
		slices.SortFunc(group.Connections, func(a, b Connection) int {
			return cmp.Or(a.Source.Compare(b.Source), a.Destination.Compare(b.Destination), cmp.Compare(a.Protocol, b.Protocol))
		})
		groups = append(groups, *group)
	}
	slices.SortFunc(groups, func(a, b Group) int {
		return cmp.Or(cmp.Compare(a.ContainerID, b.ContainerID), a.Destination.Compare(b.Destination), a.Connections[0].Source.Compare(b.Connections[0].Source))
	})
	return groups
}
