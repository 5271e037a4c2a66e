package records

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
)

// Departure is an address that may have flows although its DEL has ended them: portmap's
// rules outlast our DEL by a moment, and a container that still runs goes on sending.
type Departure struct {
	Addr netip.Addr `json:"address"`
	Key  names.Key  `json:"key"`
	// Running is set if the container still had sockets.
	Running bool `json:"running,omitempty"`
}

// Depart adds to Departures. To keep the list short it may drop the oldest, and returns those.
func (s *State) Depart(key names.Key, addrs []netip.Addr, running bool) (dropped []Departure) {
	const most = 64
	s.Departures = slices.DeleteFunc(s.Departures, func(d Departure) bool { return slices.Contains(addrs, d.Addr) })
	if len(s.Departures) >= most {
		dropped, s.Departures = s.Departures[:most/2], s.Departures[most/2:]
	}
	for _, addr := range addrs {
		s.Departures = append(s.Departures, Departure{addr, key, running})
	}
	return dropped
}

// Arrive takes an ADD's addresses off Departures. It returns those that were another's,
// and whether the attachment itself left while it ran.
func (s *State) Arrive(key names.Key, addrs []netip.Addr) (inherited []netip.Addr, reconnects bool) {
	var kept []Departure
	for _, d := range s.Departures {
		reconnects = reconnects || d.Key == key && d.Running
		switch {
		case !slices.Contains(addrs, d.Addr):
			kept = append(kept, d)
		case d.Key != key:
			inherited = append(inherited, d.Addr)
		}
	}
	s.Departures = kept
	return inherited, reconnects
}
