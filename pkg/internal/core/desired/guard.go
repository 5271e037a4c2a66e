package desired

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/guard"
	"ip-masq/pkg/internal/store/records"
)

// Guarded is a live record with the settings that it follows.
type Guarded struct {
	Record   *records.Record
	Settings *config.Settings
}

// Guard returns what the address guard should hold.
// An address is guarded where its own settings say so. A veth is
// checked unless its settings say false, so that a container under auto, on another
// network or from before the guard came on, cannot borrow a guarded address.
func Guard(members ...Guarded) guard.Desired {
	var desired guard.Desired
	snat := map[*config.Settings][]netip.Addr{}
	for _, m := range members {
		// A follower's interface is there under its first name.
		if m.Settings.Guard == config.GuardOff || m.Record.Follows {
			continue
		}
		a := guard.Attachment{Container: m.Record.ContainerID, Veth: m.Record.HostLink.Name, Addresses: m.Record.Owned(), Guarded: m.Settings.Guards()}
		if _, known := snat[m.Settings]; a.Guarded && !known {
			snat[m.Settings] = snatAddresses(m.Settings)
		}
		if a.Guarded {
			a.SNAT = slices.Concat(snat[m.Settings], m.Record.Container.Request.SNATTo)
		}
		desired = append(desired, a)
	}
	return desired
}

// snatAddresses returns, in order, each fixed source that the settings name,
// whether or not a running container uses it.
func snatAddresses(s *config.Settings) []netip.Addr {
	var addrs []netip.Addr
	for entry := range s.SNATEntries() {
		addrs = append(addrs, entry.Sources().Addresses...)
	}
	for _, g := range s.Egress.Gateways {
		for _, node := range g.Exits() {
			addrs = append(addrs, node.To...)
		}
	}
	allowed := slices.Clone(s.AllowRequests.SNATTo)
	for _, w := range s.Workloads {
		allowed = append(allowed, w.AllowRequests.SNATTo...)
	}
	for _, prefix := range allowed {
		// A wider range may hold sources that a router has a right to send.
		if prefix.IsSingleIP() {
			addrs = append(addrs, prefix.Addr())
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}
