package adopt

import (
	"cmp"

	"ip-masq/pkg/internal/core/outdated"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Affected returns the containers' open connections whose like get another
// source once they are adopted. It changes nothing. unjudged holds those whose
// labels or ranges are not known yet, which is an error too.
func (n Network) Affected(containers []Container, untracked []conntrack.Flow, store *revisions.Store, settings *config.Settings) (groups []outdated.Group, unjudged []Container, err error) {
	flows := outdated.Flows{}
	var unknown error
	for _, c := range containers {
		call, err := n.List.Call(c.capabilityArgs)
		if err != nil {
			return nil, nil, err
		}
		link, err := cniresult.Read(c.result, c.IfName)
		if err != nil {
			continue // nor can it be adopted
		}
		r := records.Of(c.Attachment, link)
		if r.Container, err = call.Container(c.cniArgs); err != nil {
			r.Container = pods.NamesOnly(c.cniArgs)
		}
		r.Container.Served = n.Served
		r.Container, err = pods.Describe(store, settings, r.Container)
		if err = cmp.Or(err, pods.RequireRanges(store, settings, r.Container)); err != nil {
			unknown, unjudged = err, append(unjudged, c)
			continue
		}
		p, refused := settings.Policy(r.Container)
		if refused != nil {
			r.Container.Request = config.Request{}
			p, _ = settings.Policy(r.Container) // only a request can be refused
		}
		flows.Adopting(r, &p)
	}
	groups, err = flows.ListWith(untracked)
	return groups, unjudged, cmp.Or(err, unknown)
}
