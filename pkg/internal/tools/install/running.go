package install

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/adopt"
)

// adoptRunning gives the policy to each running container that has no record.
func (in Installer) adoptRunning(j join, settings *config.Settings, tracked func() adopt.Tracked) error {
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
		// The agent installs after each container's start, and its watcher asks by itself.
		if in.Watched && j.Entry().Exists() {
			return unknown
		}
		return errors.Join(in.askServed(&running, nil, settings), unknown)
	}
	// Before the test packet, for which the kernel tracks a moment.
	keeper := adopt.Keeper{Network: running, Tracked: tracked()}
	if err := in.askServed(&keeper.Network, unadopted.Containers, settings); err != nil {
		return errors.Join(err, unknown)
	}
	keeper.Masqueraded = j.network.node.Host().Facts.Network(j.Name()).Answer == facts.Masqueraded
	return errors.Join(in.adopt(j.network, keeper, unadopted.Containers, settings), unknown)
}

// askServed says which case of masquerade: auto holds, and notes it in n.
func (in Installer) askServed(n *adopt.Network, containers []adopt.Container, settings *config.Settings) error {
	if !settings.Auto() {
		return nil
	}
	unknown := fmt.Sprintf("whether another program masquerades the network %q", n.List.Name())
	if in.DryRun && os.Geteuid() != 0 {
		in.Report.Warn("Only root can tell " + unknown + ".")
		return nil
	}
	status, err := n.AskServed(containers, settings, in.DryRun)
	switch {
	case err == nil:
		in.Report.Note("The " + status.Describe(n.List.Name()) + ".")
	case in.DryRun:
		in.Report.Warn(fmt.Sprintf("Cannot tell %s: %v", unknown, err))
	default:
		return fmt.Errorf("asking %s: %w", unknown, err)
	}
	n.Served = status.Served
	return nil
}

// adopt keeps the containers' open connections, and tells of those whose like get another source.
func (in Installer) adopt(n network, keeper adopt.Keeper, containers []adopt.Container, settings *config.Settings) error {
	if !in.DryRun {
		stop := keeper.StartTracking(containers, settings.Backend)
		defer stop()
	}
	untracked := keeper.Untracked(containers)
	unjudged, unsure := in.reportAffected(n, keeper.Network, containers, untracked)
	err := in.change("Adopting "+countContainers(len(containers)), "", func() error {
		keeper.Keep(untracked)
		return keeper.Adopt(containers)
	})
	if len(unjudged) > 0 {
		// What they lacked may have come in time for their adoption.
		_, unsure = in.reportAffected(n, keeper.Network, unjudged, nil)
	}
	if unsure != nil {
		in.Report.Warn("Cannot tell which open connections are affected: " + unsure.Error())
	}
	return err
}

// reportAffected shows, for one, the ranges that the network's own masquerader spares and the policy does not.
func (in Installer) reportAffected(n network, running adopt.Network, containers []adopt.Container, untracked []conntrack.Flow) (unjudged []adopt.Container, err error) {
	rev, err := n.resolve()
	if err != nil {
		return nil, err
	}
	groups, unjudged, err := running.Affected(containers, untracked, n.policies, rev.Settings)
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
	err := fmt.Errorf("neither libcni's cache nor a lease names %s (%s); restart each to give it the policy",
		countContainers(len(addrs)), firstFew(shown))
	if in.DryRun {
		in.Report.Warn(err.Error())
		return nil
	}
	return err
}

// repairRecorded puts back the rules of containers that have a record: an
// install that is killed, or a firewall reload, leaves the one without the other.
func (in Installer) repairRecorded(n *node.Node, isJoined func(network string) bool) error {
	// A dry run may lack the right to read the rules.
	if in.DryRun || in.Watched {
		return nil
	}
	known, err := n.Inventory()
	if err != nil {
		return err
	}
	lacking := slices.DeleteFunc(known.Live, func(r *records.Record) bool {
		return !isJoined(r.Network) || n.Check(r.Attachment, nil) == nil
	})
	if len(lacking) == 0 {
		return nil
	}
	return in.change("Putting back the rules of "+countContainers(len(lacking)), "", func() error {
		var failures []error
		for _, r := range lacking {
			if err := n.Repair(r.Attachment); err != nil {
				failures = append(failures, fmt.Errorf("repairing %s: %w", names.ShortID(r.ContainerID), err))
			}
		}
		return errors.Join(failures...)
	})
}
