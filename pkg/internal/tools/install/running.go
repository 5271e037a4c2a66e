package install

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/adopt"
)

// adoptRunning gives the policy to each running container that has no record.
func (in Installer) adoptRunning(j join) error {
	running := adopt.Network{List: j.network.list, Wrapper: j.wrapper.Name(), Node: j.network.node, Results: in.Layout.Results, Warn: in.Report.Warn}
	unadopted, err := running.Unadopted()
	if err != nil && in.DryRun {
		in.Report.Warn("Cannot tell which containers would be adopted: " + err.Error())
		return nil
	}
	if err != nil {
		return err
	}
	unknown := in.reportNameless(unadopted.Nameless)
	if len(unadopted.Containers) == 0 {
		return unknown
	}
	if running.MayResetFlows() {
		in.Report.Warn("The kernel tracks no connection here, so it cannot tell open ones from new. Any that the policy masquerades will be reset.")
	}
	unjudged, unsure := in.reportAffected(j.network, running, unadopted.Containers)
	err = in.change("Adopting "+countContainers(len(unadopted.Containers)), "", func() error { return running.Adopt(unadopted.Containers) })
	if len(unjudged) > 0 {
		// What they lacked may have come in time for their adoption.
		_, unsure = in.reportAffected(j.network, running, unjudged)
	}
	if unsure != nil {
		in.Report.Warn("Cannot tell which open connections are affected: " + unsure.Error())
	}
	return errors.Join(err, unknown)
}

// reportAffected shows, for one, the ranges that the network's own masquerader spares and the policy does not.
func (in Installer) reportAffected(n network, running adopt.Network, containers []adopt.Container) (unjudged []adopt.Container, err error) {
	rev, err := n.resolve()
	if err != nil {
		return nil, err
	}
	groups, unjudged, err := running.Affected(containers, n.policies, rev.Settings)
	if len(groups) > 0 {
		in.Report.Affected(groups)
	}
	return unjudged, err
}

// reportNameless fails a real run, and warns in a dry one.
func (in Installer) reportNameless(addrs []netip.Addr) error {
	if len(addrs) == 0 {
		return nil
	}
	var shown []string
	for _, addr := range addrs {
		shown = append(shown, addr.String())
	}
	err := fmt.Errorf("neither libcni's cache nor a lease names %s (%s), which only a restart can give the policy",
		countContainers(len(addrs)), firstFew(shown))
	if in.DryRun {
		in.Report.Warn(err.Error())
		return nil
	}
	return err
}

// repairRecorded puts back the rules of containers that have a record: an
// install that is killed, or a firewall reload, leaves the one without the other.
func (in Installer) repairRecorded(n network) error {
	// A dry run may lack the right to read the rules.
	if in.DryRun || in.Watched {
		return nil
	}
	known, err := n.node.Inventory()
	if err != nil {
		return err
	}
	lacking := slices.DeleteFunc(known.Live, func(r *records.Record) bool {
		return r.Network != n.list.Name() || n.node.Check(r.Attachment, nil) == nil
	})
	if len(lacking) == 0 {
		return nil
	}
	return in.change("Putting back the rules of "+countContainers(len(lacking)), "", func() error {
		var failures []error
		for _, r := range lacking {
			if err := n.node.Repair(r.Attachment); err != nil {
				failures = append(failures, fmt.Errorf("repairing %s: %w", names.ShortID(r.ContainerID), err))
			}
		}
		return errors.Join(failures...)
	})
}
