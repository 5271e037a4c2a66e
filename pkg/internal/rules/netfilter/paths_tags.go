package netfilter

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/linux/tcmark"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
)

func isTag(mark uint32) bool { return mark&egress.AnyTagMask == egress.AnyTagValue }

func filterOf(t backend.Tagging) tcmark.Filter {
	return tcmark.Filter{Link: int(t.Link.Index), Mark: t.Tag.Mark().Value, Sources: t.Sources}
}

func (paths) Tag(t backend.Tagging, mayAddQdisc func() bool) error {
	if t.Tag == 0 {
		return tcmark.Owner(isTag).Remove(int(t.Link.Index))
	}
	return tcmark.Owner(isTag).Put(filterOf(t), mayAddQdisc)
}

func (paths) IsTagged(t backend.Tagging) bool { return tcmark.Owner(isTag).Has(filterOf(t)) }

func (paths) TunnelTaggings(l *egress.Layout) (all []backend.Tagging) {
	for _, t := range l.Tunnels {
		name := t.Device()
		if len(l.Served()) > 0 {
			// With br_netfilter, the IP hooks come before the bridge's own filters.
			name = routing.PortOf(name)
		}
		if link := links.Find(name); link != (links.Link{}) {
			all = append(all, backend.Tagging{Link: link, Tag: egress.DropAll})
		}
	}
	return all
}

// untagOthers finds the filters of containers that run on with no record, or with another policy.
func (p paths) untagOthers(tagged []links.Link) error {
	veths, err := routing.Veths()
	errs := []error{err}
	for _, index := range veths {
		if !slices.ContainsFunc(tagged, func(l links.Link) bool { return int(l.Index) == index }) {
			if err := tcmark.Owner(isTag).Remove(index); !(links.Kernel{}).Gone(links.Link{Index: uint32(index)}) {
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}
