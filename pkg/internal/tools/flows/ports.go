package flows

import (
	"cmp"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/policy"
)

// ShortAt is the share of its ports at which an address is short of them. The kernel
// tries only some ports for a new connection, and so begins to fail soon after.
const ShortAt = 0.75

// The report is bounded, since each holder is a series of a metric.
const mostShortages, mostHolders = 5, 3

// Supply is the source ports that one address has toward one port of a server.
type Supply struct {
	Protocol string
	Source   netip.Addr
	Server   netip.AddrPort
	// Size counts the ports, and lowest tells apart the supplies of two settings of toPorts.
	Size   int
	lowest uint16
}

// supplyOf returns the one that a flow's port is from. It is false for a flow that takes none.
func supplyOf(f *Flow) (s Supply, takesPort bool) {
	port := f.TranslatedSource.Port()
	holdsPort := func(r policy.PortRange) bool { return r.First <= port && port <= r.Last }
	ranges := f.toPorts
	if !slices.ContainsFunc(ranges, holdsPort) {
		// The kernel keeps a privileged port among its like.
		own := []policy.PortRange{{First: 1, Last: 511}, {First: 600, Last: 1023}, {First: 1024, Last: 65535}}
		ranges = slices.DeleteFunc(own, func(r policy.PortRange) bool { return !holdsPort(r) })
	}
	if f.Verdict == policy.Keep || len(ranges) == 0 {
		return s, false
	}
	s = Supply{Protocol: f.Protocol, Source: f.TranslatedSource.Addr(), Server: f.TranslatedDestination, lowest: ranges[0].First}
	for _, r := range ranges {
		s.Size += int(r.Last-r.First) + 1
	}
	return s, true
}

// PortUse counts the ports that flows hold. A closed connection holds its own until its entry times out.
type PortUse struct {
	// Highest is the largest share that is used of any Supply.
	Highest float64

	// used goes by a hash, since there may be as many supplies as flows.
	used  map[uint64]int32
	seed  maphash.Seed
	short map[Supply]int
}

// NewPortUse returns one that has counted nothing.
func NewPortUse() *PortUse {
	return &PortUse{used: map[uint64]int32{}, seed: maphash.MakeSeed(), short: map[Supply]int{}}
}

// Count takes a flow that Each has given.
func (u *PortUse) Count(f *Flow) {
	supply, takesPort := supplyOf(f)
	if !takesPort {
		return
	}
	key := maphash.Comparable(u.seed, supply)
	u.used[key]++
	// A listing may repeat an entry.
	used := min(int(u.used[key]), supply.Size)
	share := float64(used) / float64(supply.Size)
	if u.Highest = max(u.Highest, share); share >= ShortAt {
		u.short[supply] = used
	}
}

// Shortage is a supply that is running out.
type Shortage struct {
	Supply
	Used int
	// Holders has those with the most ports first.
	Holders []Holder
}

// Share returns the part that is used.
func (s Shortage) Share() float64 { return float64(s.Used) / float64(s.Size) }

// Holder is a container, or on a gateway a node that sends to it.
type Holder struct {
	ContainerID, Name string
	Sender            netip.Addr
	// Ports counts all that it holds, and Closed those of connections that have ended.
	Ports, Closed int
}

func (h Holder) String() string {
	switch {
	case h.Sender.IsValid():
		return "the node " + h.Sender.String()
	case h.Name != "":
		return h.Name + " (" + names.ShortID(h.ContainerID) + ")"
	}
	return names.ShortID(h.ContainerID)
}

// Shortages returns the few worst, and counts them all. If there are any, it lists the flows again to name their holders.
func (u *PortUse) Shortages(n *inventory.Snapshot) (worst []Shortage, count int, err error) {
	if len(u.short) == 0 {
		return nil, 0, nil
	}
	for supply, used := range u.short {
		worst = append(worst, Shortage{Supply: supply, Used: used})
	}
	slices.SortFunc(worst, func(a, b Shortage) int {
		return cmp.Or(cmp.Compare(b.Share(), a.Share()), a.Server.Compare(b.Server), a.Source.Compare(b.Source), cmp.Compare(a.Protocol, b.Protocol))
	})
	worst = worst[:min(len(worst), mostShortages)]
	tallies := map[Supply]holders{}
	for _, s := range worst {
		tallies[s.Supply] = holders{}
	}
	err = Each(n, func(f Flow) {
		if supply, takesPort := supplyOf(&f); takesPort && tallies[supply] != nil {
			tallies[supply].count(&f)
		}
	})
	for i, s := range worst {
		worst[i].Holders = tallies[s.Supply].largest()
	}
	return worst, len(u.short), err
}

// holders has keys whose counts are zero.
type holders map[Holder]Holder

func (all holders) count(f *Flow) {
	who := Holder{ContainerID: f.ContainerID, Name: f.Qualified()}
	if f.Passage != nil {
		who.Sender = f.Sender
	}
	h := cmp.Or(all[who], who)
	if h.Ports++; f.Closed {
		h.Closed++
	}
	all[who] = h
}

func (all holders) largest() []Holder {
	sorted := slices.SortedFunc(maps.Values(all), func(a, b Holder) int {
		return cmp.Or(cmp.Compare(b.Ports, a.Ports), cmp.Compare(a.ContainerID, b.ContainerID), a.Sender.Compare(b.Sender))
	})
	return sorted[:min(len(sorted), mostHolders)]
}
