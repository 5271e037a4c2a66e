package metrics

import (
	"cmp"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/tools/flows"
)

// portsUsed has no sample if use is nil, where the kernel cannot tell.
func portsUsed(use *flows.PortUse) *family {
	f := newFamily("ip_masq_source_ports_used_ratio", gauge, "The highest share of its ports that a source address has used toward one server.")
	if use != nil {
		f.addFraction(use.Highest)
	}
	return f
}

func portsHeld(shortages []flows.Shortage) *family {
	f := newFamily("ip_masq_source_ports_held", gauge, "Source ports held by the containers or sending nodes that hold the most, where ports are running out.")
	for _, s := range shortages {
		for _, h := range s.Holders {
			holder := cmp.Or(h.Name, names.ShortID(h.ContainerID))
			if h.Sender.IsValid() {
				holder = h.Sender.String()
			}
			f.add(uint64(h.Ports), "holder", holder, "protocol", s.Protocol, "server", s.Server.String(), "source", s.Source.String())
		}
	}
	return f
}
