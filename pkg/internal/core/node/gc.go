package node

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/store/records"
)

// ourPlugin is the Plugin of findings about our own rules.
const ourPlugin = "ip-masq"

// Finding is a removal with its proof, or a suspect and why it was kept.
type Finding struct {
	// Removed is also set in a dry run, for what would go.
	Removed     bool         `json:"removed"`
	Plugin      string       `json:"plugin"`
	Network     string       `json:"network"`
	ContainerID string       `json:"containerID"`
	Object      string       `json:"object"`
	Addresses   []netip.Addr `json:"addresses"`
	Reason      string       `json:"reason"`
	// HostPorts lists the ports of the node that the rules take.
	HostPorts []foreign.HostPort `json:"-"`
}

func ourFinding(o sweep.Ours, places []backend.RuleSet, v sweep.Verdict) Finding {
	var parts []string
	for _, place := range places {
		parts = append(parts, place.String())
	}
	if o.Record != nil || o.Damaged || len(parts) == 0 {
		parts = append(parts, "record")
	}
	return Finding{
		Removed: v.Dead, Plugin: ourPlugin, Network: o.Names.Network, ContainerID: o.Names.ContainerID,
		Object: string(o.Key) + " (" + strings.Join(parts, ", ") + ")", Addresses: append([]netip.Addr{}, o.Addresses...), Reason: v.Reason,
	}
}

func otherFinding(r foreign.Rules, v sweep.Verdict) Finding {
	return Finding{
		Removed: v.Dead, Plugin: r.Plugin, Network: r.Network, ContainerID: r.ContainerID, Reason: v.Reason,
		Object: r.Chain + " (" + r.RuleSet.String() + ")", Addresses: append([]netip.Addr{}, r.Addresses...), HostPorts: r.HostPorts,
	}
}

func (w *networkSweep) findings() []Finding {
	var findings []Finding
	for i, v := range w.forOwn {
		if v.Reason != "" {
			findings = append(findings, ourFinding(w.own[i], w.places[w.own[i].Key], v))
		}
	}
	for i, v := range w.forClaimed {
		if v.Reason != "" {
			findings = append(findings, otherFinding(w.claimed[i], v))
		}
	}
	return findings
}

const sweepInterval = time.Minute

// sweepIfDue is the sweep that an ADD makes. It never fails the ADD.
func (a *addition) sweepIfDue(settings *config.Settings, tookOver bool) {
	network := a.state.Network(a.Network)
	// A clock that was set back must not put the sweep off.
	age := time.Since(network.Swept)
	if a.Adopt || age >= 0 && age < sweepInterval && !a.HasHostPorts && !a.Wrapped && !tookOver {
		return
	}
	network.Swept = time.Now().UTC()
	network.LeaseDir = sweep.LocateByLease(a.Network, a.ContainerID, a.record.Addrs(), a.LeaseDir, network.LeaseDir)
	log := a.logTo(settings.LogFile, settings.LogLevel)
	s, err := a.gather(settings.Sweep)
	if err == nil {
		w := a.newSweep(a.Network, s, sweep.Orders{}, log)
		err = errors.Join(w.run(network.LeaseDir), s.unread, a.tidy(s, w))
	}
	if err != nil {
		log.Warn("the sweep did not finish", "network", a.Network, "error", err)
	}
}

// tidy removes the chains and files that nothing refers to, and fills gaps in the mapping.
func (t *turn) tidy(s *suspects, sweeps ...*networkSweep) error {
	gone := map[names.Key]bool{}
	for _, w := range sweeps {
		for i, v := range w.forOwn {
			gone[w.own[i].Key] = v.Dead && s.unread == nil
		}
	}
	left := slices.DeleteFunc(slices.Clone(s.records), func(r *records.Record) bool { return gone[r.Key()] })
	inUse := map[string]bool{}
	for _, r := range left {
		inUse[r.Revision] = true
	}
	errs := []error{t.removeFrom(s.debris, nil), t.store.Tidy(), t.editMapping(func(m records.Mapping) {
		noteUntagged(m, left)
		for _, w := range sweeps {
			w.pruneMapping(m)
		}
	})}
	if len(s.newer) == 0 {
		errs = append(errs, t.revisions.Prune(inUse))
	}
	return errors.Join(errs...)
}

// pruneMapping drops other plugins' chains that do not exist and are not about to.
func (w *networkSweep) pruneMapping(m records.Mapping) {
	if w.unread != nil || w.evidence.Leases == nil || !w.sawOthers {
		return
	}
	for chain, owner := range m {
		if owner.Network != w.network.Name || strings.HasPrefix(chain, iptables.Prefix) || w.evidence.HasLease(owner.ContainerID) {
			continue
		}
		if !slices.ContainsFunc(w.others, func(r foreign.Rules) bool { return r.Chain == chain }) {
			delete(m, chain)
		}
	}
}

// GC is the CNI's verb: it sweeps one network, by the runtime's list if it has one.
func (n *Node) GC(network string, entry []byte, wrapped bool, orders sweep.Orders) error {
	t, err := n.begin("GC " + network)
	if err != nil {
		return err
	}
	defer t.end()
	// With settings that cannot be read, only our own rules are sure to be wanted gone.
	withOthers, log := false, n.log
	if rev, err := n.revisions.Resolve(network, entry, wrapped); err == nil {
		withOthers, log = rev.Settings.Sweep, n.logTo(rev.Settings.LogFile, rev.Settings.LogLevel)
	} else {
		log.Warn("leaving other plugins' rules alone", "error", err)
	}
	s, err := t.gather(withOthers)
	if err != nil {
		return err
	}
	for _, u := range s.newer {
		if u.Key.In(network) {
			log.Warn("kept", "error", u.Err)
		}
	}
	w := t.newSweep(network, s, orders, log)
	return errors.Join(w.run(w.locateLeases(sweep.Configured()[network])), s.unread, t.tidy(s, w))
}

// SweepOptions are the flags of the gc command.
type SweepOptions struct {
	DryRun bool
	// Only names a container to remove, dead or not, instead of sweeping.
	Only string
}

// Sweep is the gc command: it sweeps every network that has left a trace.
func (n *Node) Sweep(options SweepOptions) ([]Finding, error) {
	begin := func() (*turn, error) { return n.begin("gc") }
	if options.DryRun {
		begin = n.beginReading
	}
	t, err := begin()
	if err != nil {
		return nil, err
	}
	defer t.end()
	if err := t.inNodeNamespace(); err != nil {
		return nil, err
	}
	return t.sweepAll(options, true)
}

// sweepAll covers networks that never had the plugin only if everywhere is set.
func (t *turn) sweepAll(options SweepOptions, everywhere bool) ([]Finding, error) {
	s, err := t.gather(true)
	if err != nil {
		return nil, err
	}
	return t.sweepGathered(*s, options, everywhere)
}

// sweepGathered takes a copy, from which it drops the rules that are claimed.
func (t *turn) sweepGathered(s suspects, options SweepOptions, everywhere bool) ([]Finding, error) {
	configured := sweep.Configured()
	networks, _ := t.revisions.Networks()
	if everywhere {
		networks = append(networks, s.networks()...)
		for name := range configured {
			networks = append(networks, name)
		}
	}
	slices.Sort(networks)
	networks = slices.DeleteFunc(slices.Compact(networks), func(name string) bool { return name == "" })

	var sweeps []*networkSweep
	var findings []Finding
	errs := []error{s.unread}
	for _, network := range networks {
		withOthers, log := t.sweepSettings(network)
		own := s
		if !withOthers && options.Only == "" {
			own.others, own.sawOthers = nil, false
		}
		w := t.newSweep(network, &own, sweep.Orders{Only: options.Only}, log)
		w.dryRun = options.DryRun
		errs = append(errs, w.run(w.locateLeases(configured[network])))
		sweeps, findings = append(sweeps, w), append(findings, w.findings()...)
		if withOthers {
			// Rules that name no network are judged once, by the first to claim them.
			s.others = slices.DeleteFunc(slices.Clone(s.others), func(r foreign.Rules) bool {
				return r.Network == "" && slices.ContainsFunc(w.claimed, r.SameAs)
			})
		}
	}
	if options.Only == "" && everywhere {
		findings = append(findings, s.unclaimed(networks)...)
	}
	if !options.DryRun {
		errs = append(errs, t.tidy(&s, sweeps...))
	}
	return findings, errors.Join(errs...)
}

func (t *turn) sweepSettings(network string) (withOthers bool, log *slog.Logger) {
	rev, err := t.revisions.LastGood(network)
	if err != nil {
		return true, t.log
	}
	return rev.Settings.Sweep, t.logTo(rev.Settings.LogFile, rev.Settings.LogLevel)
}

// unclaimed reports what belongs to none of the networks.
func (s *suspects) unclaimed(networks []string) []Finding {
	unknown := sweep.Verdict{Reason: "nothing says which network it belongs to"}
	var findings []Finding
	for _, o := range s.ours {
		if !slices.ContainsFunc(networks, o.Key.In) {
			findings = append(findings, ourFinding(o, s.places[o.Key], unknown))
		}
	}
	for _, r := range s.others {
		// A chain with no address has no rules, and so does no harm.
		if r.Network == "" && len(r.Addresses) > 0 {
			findings = append(findings, otherFinding(r, unknown))
		}
	}
	for _, u := range s.newer {
		findings = append(findings, ourFinding(sweep.Ours{Key: u.Key}, s.places[u.Key], sweep.Verdict{Reason: u.Err.Error()}))
	}
	return findings
}
