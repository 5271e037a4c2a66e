package adopt

import (
	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
)

// Affected returns the containers' open connections whose like get another
// source once they are adopted. It changes nothing.
func (n Network) Affected(containers []Container, settings *config.Settings) ([]outdated.Group, error) {
	flows := outdated.Flows{}
	for _, c := range containers {
		call, err := n.List.Call(c.capabilityArgs)
		if err != nil {
			return nil, err
		}
		r := &records.Record{Attachment: c.Attachment}
		if r.ReadResult(c.result) != nil {
			continue // nor can it be adopted
		}
		r.Container, err = call.Container(c.cniArgs)
		p, refused := settings.Policy(r.Container)
		if err != nil || refused != nil {
			r.Container = namesOnly(c.cniArgs)
			p, _ = settings.Policy(r.Container) // only a request can be refused
		}
		flows.Adopting(r, &p)
	}
	return flows.List()
}
