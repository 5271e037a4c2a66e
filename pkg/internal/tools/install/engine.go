package install

import (
	"errors"
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/internal/tools/adopt"
	"ip-masq/pkg/internal/tools/engines"
)

// Engine is what install and uninstall need of a container engine that has no CNI.
type Engine interface {
	Name() names.Engine
	// Found reports, without starting or asking it, whether this node has the engine.
	Found() bool
	// Hook makes the engine's new containers reach us, and Unhook undoes that. Both are safe to repeat.
	Hook(Installer) error
	Unhook(Installer) error
	// Running lists the attachments of the networks that we join.
	Running() ([]engines.Attachment, error)
}

// Change tells of a change to the node and, unless this is a dry run, makes it.
func (in Installer) Change(text string, apply func() error) error { return in.change(text, "", apply) }

// InstallEngine hooks into an engine, and then adopts the containers that started without us.
func (in Installer) InstallEngine(e Engine) error {
	// An engine that does not answer is found out before anything is changed.
	if _, err := e.Running(); err != nil {
		return err
	}
	n := node.Open(config.DefaultDataDir, in.Log)
	rev, err := in.storeLastGood(n, e.Name().DefaultNetwork(), config.EngineEntry())
	if err != nil {
		return fmt.Errorf("not installing, because containers could not get the policy: %w", err)
	}
	if err := e.Hook(in); err != nil {
		return err
	}
	in.checkWatcher(n, rev.Settings)
	running, err := e.Running()
	if err == nil {
		err = errors.Join(in.repairRecorded(n, e.Name().Owns), in.adoptAttachments(n, running, rev))
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNotAdopted, err)
	}
	return nil
}

func (in Installer) adoptAttachments(n *node.Node, running []engines.Attachment, rev *revisions.Revision) error {
	known, err := n.Inventory()
	if err != nil && in.DryRun {
		in.Report.Warn("Cannot tell which containers would be adopted: " + err.Error())
		return nil
	}
	if err != nil {
		return err
	}
	recorded := map[names.Attachment]bool{}
	for _, r := range known.Live {
		recorded[r.Attachment] = true
	}
	running = slices.DeleteFunc(running, func(a engines.Attachment) bool { return recorded[a.Names()] })
	if len(running) == 0 {
		return nil
	}
	var requests []node.Request
	var containers []adopt.Container
	for _, a := range running {
		req, _ := a.Request() // Adopt tells of a bad label
		requests, containers = append(requests, req), append(containers, adopt.ContainerOf(req))
	}
	// An engine has NAT rules for IPv4 at least, so conntrack knows those connections.
	keeper := adopt.Keeper{Network: adopt.Network{Warn: in.Report.Warn}, Tracked: adopt.ReadTracked(), Masqueraded: true}
	if !in.DryRun {
		stop := keeper.StartTracking(containers, rev.Settings.Backend)
		defer stop()
	}
	untracked := keeper.Untracked(containers)
	groups, _, err := adopt.Affected(requests, untracked, n.Host().Revisions, rev.Settings)
	if err != nil {
		in.Report.Warn("Cannot tell which open connections are affected: " + err.Error())
	}
	if len(groups) > 0 {
		in.Report.Affected(groups)
	}
	return in.Change("Adopting "+countContainers(distinctContainers(running)), func() error {
		keeper.Keep(untracked)
		return in.adoptEach(n, running)
	})
}

// adoptEach lets no container's failure stop the others.
func (in Installer) adoptEach(n *node.Node, running []engines.Attachment) error {
	var failures []error
	for _, a := range running {
		refused, err := engines.Adopt(n, a)
		if err != nil {
			failures = append(failures, fmt.Errorf("adopting %q: %w", a.Name, err))
		} else if refused != nil {
			in.Report.Warn(fmt.Sprintf("%q gets the policy without its own request: %v", a.Name, refused))
		}
	}
	return errors.Join(failures...)
}

func distinctContainers(running []engines.Attachment) int {
	ids := map[string]bool{}
	for _, a := range running {
		ids[a.ContainerID] = true
	}
	return len(ids)
}

// UninstallEngine unhooks from an engine, and then removes the rules and records of its
// networks. Running containers keep their way out, since the engine's own rules never left.
func (in Installer) UninstallEngine(e Engine) error {
	if err := e.Unhook(in); err != nil {
		return err
	}
	n := node.Open(config.DefaultDataDir, in.Log)
	known, err := n.Inventory()
	if err != nil {
		return err
	}
	networks, err := n.Host().Revisions.Networks()
	if err != nil {
		return err
	}
	for _, r := range known.Records {
		networks = append(networks, r.Network)
	}
	slices.Sort(networks)
	for _, network := range slices.Compact(networks) {
		if !e.Name().Owns(network) {
			continue
		}
		text := fmt.Sprintf("Removing the rules and records of the network %q", network)
		if err := in.Change(text, func() error { return n.Release(network) }); err != nil {
			return err
		}
	}
	return nil
}

// engineAdvice names the engines that this node has, for a command that found no conflist.
func (in Installer) engineAdvice() (advice string) {
	for _, e := range in.Engines {
		if e.Found() {
			advice += fmt.Sprintf(". This node has %s, which reads no conflist: use --%[1]s", e.Name())
		}
	}
	return advice
}
