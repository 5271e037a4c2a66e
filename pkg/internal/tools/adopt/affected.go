package adopt

import (
	"cmp"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/core/node"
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
func (n Network) Affected(containers []Container, untracked []conntrack.Flow, store *revisions.Store, settings *config.Settings) (groups []flows.Group, unjudged []Container, err error) {
	var requests []node.Request
	for _, c := range containers {
		call, err := n.List.Call(c.capabilityArgs)
		if err != nil {
			return nil, nil, err
		}
		req := node.Request{Attachment: c.Attachment}
		req.Interface, err = cniresult.Read(c.result, c.IfName)
		if err != nil {
			continue // nor can it be adopted
		}
		req.Container, err = c.described(call)
		if err != nil {
			req.Container = c.namesOnly()
		}
		req.Container.Served = n.Served
		requests = append(requests, req)
	}
	groups, unknown, err := Affected(requests, untracked, store, settings)
	isJudged := func(c Container) bool { return !slices.Contains(unknown, c.Attachment) }
	return groups, slices.DeleteFunc(slices.Clone(containers), isJudged), err
}

// Affected is Network.Affected for containers whose ADD is known.
func Affected(requests []node.Request, untracked []conntrack.Flow, store *revisions.Store, settings *config.Settings) (groups []flows.Group, unjudged []names.Attachment, err error) {
	owners := flows.Owners{}
	var unknown error
	for _, req := range requests {
		r := records.Of(req.Attachment, req.Interface)
		r.Container, err = pods.Describe(store, settings, req.Container)
		if err = cmp.Or(err, pods.RequireRanges(store, settings, r.Container)); err != nil {
			unknown, unjudged = err, append(unjudged, req.Attachment)
			continue
		}
		p, refused := settings.Policy(r.Container)
		if refused != nil {
			r.Container.Request = config.Request{}
			p, _ = settings.Policy(r.Container) // only a request can be refused
		}
		owners.Adopting(r, &p)
	}
	groups, err = owners.ListWith(untracked)
	return groups, unjudged, cmp.Or(err, unknown)
}
