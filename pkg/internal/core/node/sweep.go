package node

import (
	"cmp"
	"errors"
	"log/slog"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// networkSweep is one sweep of one network.
type networkSweep struct {
	*turn
	*suspects
	network  *records.Network
	log      *slog.Logger
	evidence sweep.Evidence
	dryRun   bool

	own                []sweep.Ours
	claimed            []foreign.Rules
	forOwn, forClaimed []sweep.Verdict
}

func (t *turn) newSweep(network string, s *suspects, orders sweep.Orders, log *slog.Logger) *networkSweep {
	w := &networkSweep{
		turn: t, suspects: s, network: t.state.Network(network), log: log,
		evidence: sweep.Evidence{Orders: orders, Network: network, BootID: t.bootID, Records: s.records, Answering: links.Answering},
	}
	w.own = slices.DeleteFunc(slices.Clone(s.ours), func(o sweep.Ours) bool {
		return !o.Key.In(network) || o.Names.Network != "" && o.Names.Network != network
	})
	for _, o := range w.own {
		if o.Record != nil {
			for _, address := range o.Record.Addresses {
				w.learnSubnet(address.Masked())
			}
		}
	}
	return w
}

func (w *networkSweep) learnSubnet(subnet netip.Prefix) {
	if !subnet.IsSingleIP() && !slices.Contains(w.network.Subnets, subnet) {
		w.network.Subnets = append(w.network.Subnets, subnet)
	}
}

// locateLeases finds the store when no container is being added.
func (w *networkSweep) locateLeases(configured sweep.IPAM) string {
	for _, subnet := range configured.Subnets() {
		w.learnSubnet(subnet)
	}
	if dir := cmp.Or(w.network.LeaseDir, configured.Store(w.network.Name)); dir != "" || configured.Type != "" {
		return dir
	}
	return sweep.LocateByAddress(w.network.Name, w.namedAddresses())
}

// namedAddresses returns the addresses that are sure to be this network's.
func (w *networkSweep) namedAddresses() []netip.Addr {
	var addrs []netip.Addr
	for _, o := range w.own {
		addrs = append(addrs, o.Addresses...)
	}
	for _, r := range w.others {
		if r.Network == w.network.Name {
			addrs = append(addrs, r.Addresses...)
		}
	}
	return addrs
}

// run judges, and unless it is a dry run removes the dead.
func (w *networkSweep) run(leaseDir string) error {
	if err := w.judge(leaseDir); err != nil {
		return err
	}
	isDead := func(v sweep.Verdict) bool { return v.Dead }
	if w.dryRun || !slices.ContainsFunc(w.forOwn, isDead) && !slices.ContainsFunc(w.forClaimed, isDead) {
		return nil
	}
	// The probe took a while, and bridge and portmap do not wait for our lock.
	release, err := sweep.FreezeLeases(leaseDir)
	if err == nil {
		defer release()
		err = w.judge(leaseDir)
	}
	if err == nil {
		err = w.remove()
	}
	if err != nil {
		for _, verdicts := range [][]sweep.Verdict{w.forOwn, w.forClaimed} {
			for i, v := range verdicts {
				if v.Dead {
					verdicts[i] = sweep.Verdict{Reason: v.Reason + ", but the removal did not finish"}
				}
			}
		}
	}
	return err
}

func (w *networkSweep) judge(leaseDir string) (err error) {
	if leaseDir != "" {
		if w.evidence.Leases, err = sweep.ReadLeases(leaseDir); err != nil {
			return err
		}
	}
	known := foreign.Network{Name: w.network.Name, Subnets: slices.Clone(w.network.Subnets)}
	for _, addr := range w.namedAddresses() {
		if !slices.ContainsFunc(w.network.Subnets, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			known.Subnets = append(known.Subnets, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	for _, o := range w.own {
		known.IDs = append(known.IDs, o.Names.ContainerID)
	}
	for _, lease := range w.evidence.Leases {
		known.IDs = append(known.IDs, lease.ContainerID)
	}
	for _, valid := range w.evidence.Valid {
		known.IDs = append(known.IDs, valid.ContainerID)
	}
	known.IDs = slices.DeleteFunc(append(known.IDs, w.evidence.Only), func(id string) bool { return id == "" })
	w.claimed = known.Claim(w.others)
	w.forOwn, w.forClaimed = w.evidence.Judge(w.own, w.claimed)
	return nil
}

// remove takes other plugins' rules first, since our records are their proof.
func (w *networkSweep) remove() error {
	var others []foreign.Rules
	var ours []doomed
	var keys []names.Key
	var places []backend.RuleSet
	var addrs []netip.Addr
	orphaned := func(id string, all []netip.Addr) []netip.Addr {
		return slices.DeleteFunc(slices.Clone(all), func(addr netip.Addr) bool { return id == "" || w.evidence.IsAnothers(addr, id) })
	}
	for i, r := range w.claimed {
		if w.forClaimed[i].Dead {
			others, addrs = append(others, r), append(addrs, orphaned(r.ContainerID, r.Addresses)...)
		}
	}
	for i, o := range w.own {
		if w.forOwn[i].Dead {
			ours, keys = append(ours, doomed{o.Key, o.Addresses}), append(keys, o.Key)
			places = append(places, w.places[o.Key]...)
			addrs = append(addrs, orphaned(cmp.Or(o.Names.ContainerID, string(o.Key)), o.Addresses)...)
		}
	}
	places = slices.DeleteFunc(backend.RuleSets(), func(p backend.RuleSet) bool { return !slices.Contains(places, p) })
	if err := errors.Join(w.removeOthers(others), w.removeFrom(places, keys)); err != nil {
		return err
	}
	// After the rules, or a stream of packets would bind to the dead DNAT again.
	w.forgetMatching(func(f conntrack.Flow) bool {
		return slices.ContainsFunc(addrs, f.Involves) || slices.ContainsFunc(others, func(r foreign.Rules) bool { return misdirected(f, r) })
	})
	w.flows.Wait()
	if w.unread == nil {
		if err := w.removeRecords(ours); err != nil {
			return err
		}
	}
	for _, f := range w.findings() {
		if f.Removed {
			w.state.SweepRemovals++
			w.log.Info("swept", "network", f.Network, "containerID", f.ContainerID, "plugin", f.Plugin, "object", f.Object, "proof", f.Reason)
		}
	}
	return nil
}

// misdirected reports whether a dead chain sent a UDP flow to its address. If
// that has a new owner the flow would stay with it for as long as packets come.
func misdirected(f conntrack.Flow, dead foreign.Rules) bool {
	port := foreign.HostPort{Protocol: f.Protocol, Port: f.Original.Destination.Port()}
	return f.Protocol == policy.UDP && f.DNATed && slices.Contains(dead.HostPorts, port) && slices.Contains(dead.Addresses, f.Reply.Source.Addr())
}
