package docker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/hold"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/engines"
)

// depth says what a round asks Docker about. Each has the earlier ones in it.
type depth int

const (
	// newcomers are the veths that have no record, and have not been tried.
	newcomers depth = iota
	// retries are the containers that are held for a reason.
	retries
	// networks may have bridges with names of their own.
	networks
	// everyone may have another name by now, or a new dockerd's rules.
	everyone
)

// round makes the records and the hold agree with the veths on Docker's bridges.
// Events only start one, so none can be lost or come out of order.
type round struct {
	// api is nil while dockerd cannot be asked. New containers then stay held.
	api    *api
	depth  depth
	kernel *hold.Kernel
	log    *slog.Logger
	// sparesEarlier is for install, which adopts those itself.
	sparesEarlier bool

	node   *node.Node
	state  *state
	census links.Census
}

// runLocked does nothing, but remove a hold that saved rules have brought back, unless we are installed.
func (r *round) runLocked(ctx context.Context) (faults []string, err error) {
	socket, err := installedSocket()
	if err != nil {
		return nil, err
	}
	if socket == "" {
		return nil, r.kernel.Remove()
	}
	lock, err := nodelock.Take(folder, "following Docker")
	if err != nil {
		return nil, err
	}
	defer lock.Release()
	if socket, err := installedSocket(); socket == "" && err == nil {
		return nil, removeFolder() // an uninstall came first, and the lock has made it again
	}
	return r.run(ctx)
}

// run returns what is wrong with containers in faults, and in err what another round may mend.
func (r *round) run(ctx context.Context) (faults []string, err error) {
	r.node, r.state = node.Open(config.DefaultDataDir, r.log), readState()
	r.census = links.Kernel{}.Census()
	if r.census.Fault != nil {
		return nil, r.census.Fault
	}
	before, err := r.node.Inventory()
	if err != nil {
		return nil, err
	}
	var unasked error
	if r.api != nil {
		unasked = r.ask(ctx, before)
	}
	after, err := r.node.Inventory()
	if err != nil {
		return nil, err
	}
	r.forgetSettled(recorded(after))
	policy, senders, badPolicy := wantedHold(after, r.state, r.census)
	err = errors.Join(unasked, badPolicy, r.kernel.Apply(policy, senders), r.state.save())
	// Last, since nobody waits for it.
	for _, record := range after.Records {
		if status, _ := after.Status(record); status == "dead" && names.Docker.Owns(record.Network) {
			r.node.Del(record.Attachment, "")
		}
	}
	return append(slices.Sorted(maps.Values(r.state.Held)), lostExemptions(after)...), err
}

// wanted returns the veths to ask about.
func (r *round) wanted(known map[string]*records.Record) []links.Veth {
	return slices.DeleteFunc(r.state.ports(r.census), func(v links.Veth) bool {
		_, isHeld := r.state.Held[v.Name]
		return known[v.Name] != nil && r.depth < everyone || isHeld && r.depth < retries || r.sparesEarlier && r.state.isEarlier(v.Name)
	})
}

func (r *round) ask(ctx context.Context, before *inventory.Snapshot) (err error) {
	known := recorded(before)
	if r.depth < networks && len(r.wanted(known)) == 0 {
		return nil
	}
	if r.depth == everyone {
		if r.state.Release, err = r.api.release(ctx); err != nil {
			return err
		}
	}
	all, err := get[[]network](ctx, r.api, "/networks")
	if err != nil {
		return err
	}
	r.state.takeNetworks(all)
	senders, err := describe(ctx, r.api, all, r.census, r.wanted(known))
	if err == nil {
		err = noteShut(r.kernel, &before.State.Probes, senders)
	}
	if err != nil {
		return err
	}
	for _, s := range senders {
		err = errors.Join(err, r.attach(s, known[s.Interface.HostLink.Name]))
	}
	return err
}

func noteShut(kernel *hold.Kernel, probes *backend.Probes, senders []sender) error {
	if len(senders) == 0 {
		return nil
	}
	shut, err := kernel.ReadShut(probes)
	for i := range senders {
		for _, own := range senders[i].Interface.Addresses {
			senders[i].RepliesDropped = senders[i].RepliesDropped || shut[own.Addr()]
		}
	}
	return err
}

// attach gives a sender its rules, unless old, its record, says the same. Only a busy lock is an error.
func (r *round) attach(s sender, old *records.Record) error {
	veth := s.Interface.HostLink.Name
	if old != nil {
		s.IfName = old.IfName // the container may have renamed it
	}
	request, err := s.Request()
	switch {
	case s.fault != nil:
		err = s.fault
	case old != nil && err == nil && says(old, request.Container):
		return nil
	case old != nil:
		err = engines.Add(r.node, s.Attachment)
		if config.IsRefusedRequest(err) {
			s.Labels, s.NetworkLabels = nil, nil // it runs without that request already
			err = engines.Add(r.node, s.Attachment)
		}
	case r.state.isEarlier(veth):
		_, err = engines.Adopt(r.node, s.Attachment)
	default:
		err = engines.Add(r.node, s.Attachment)
	}
	if len(s.ignored) > 0 && old == nil {
		r.log.Warn(fmt.Sprintf("%s has %q from its image, which is ignored: only a container's own labels count", s.title(), strings.Join(s.ignored, ", ")))
	}
	switch {
	case err == nil:
	case node.Busy(err):
		return err
	case old != nil:
		r.log.Warn(s.title()+" keeps the rules that it has", "error", err)
	case r.state.isEarlier(veth):
		r.state.Held[veth] = fmt.Sprintf("%s has no policy: %v", s.title(), err)
	default:
		r.state.Held[veth] = fmt.Sprintf("%s is held: %v", s.title(), err)
	}
	return nil
}

func says(r *records.Record, c config.Container) bool {
	old := r.Container
	return old.Given == c.Given && old.RepliesDropped == c.RepliesDropped && fmt.Sprint(old.Request) == fmt.Sprint(c.Request)
}

// forgetSettled drops what the state says of veths that have a record by now, or are gone.
func (r *round) forgetSettled(known map[string]*records.Record) {
	isSettled := func(veth string) bool { return known[veth] != nil || links.FindVeth(veth) == links.Link{} }
	maps.DeleteFunc(r.state.Held, func(veth, _ string) bool { return isSettled(veth) })
	r.state.Earlier = slices.DeleteFunc(r.state.Earlier, func(s hold.Sender) bool { return isSettled(s.Veth) })
}

// Sync is one round, for the sync command. It returns what is wrong afterwards.
func Sync(ctx context.Context, log *slog.Logger) []string {
	r := round{depth: everyone, kernel: new(hold.Kernel), log: log}
	defer r.kernel.Close()
	if socket, _ := installedSocket(); socket != "" && len(daemons()) > 0 { // the round tells of an error
		r.api = newAPI(socket)
	}
	faults, err := r.runLocked(ctx)
	if err != nil {
		faults = append(faults, err.Error())
	}
	return faults
}
