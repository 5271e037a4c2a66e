package metrics

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"ip-masq/pkg/internal/base/buildinfo"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/flows"
	"ip-masq/pkg/policy"
)

// Collect returns the metrics of the node whose records are in dataDir, and of
// doctor's findings there. It takes no lock and changes nothing.
func Collect(dataDir string, findings []doctor.Finding) (string, error) {
	n, err := inventory.ReadAnywhere(dataDir, slog.New(slog.DiscardHandler))
	if err != nil {
		return "", err
	}
	tracked, use, err := countFlows(n)
	if err != nil {
		return "", err
	}
	var shortages []flows.Shortage
	if use != nil {
		shortages, _, _ = use.Shortages(n) // the ratio is worth telling without the holders
	}
	networks, err := n.Networks()
	if err != nil {
		return "", err
	}
	exits, err := n.Exits()
	if err != nil {
		return "", err
	}
	state, lastSync := n.State, uint64(0)
	if !state.LastGoodSync.IsZero() {
		lastSync = uint64(state.LastGoodSync.Unix())
	}
	return render(
		single("ip_masq_build_info", gauge, "Always 1.", 1, "version", buildinfo.Version),
		countAttachments(n),
		single("ip_masq_unreadable_records", gauge, "Records that are damaged, or from a newer version.", uint64(len(n.Unreadable))),
		tracked,
		portsUsed(use),
		portsHeld(shortages),
		gatewayStates(exits),
		floatingHolders(n.State.Paths),
		selectedNodes(n, networks),
		hostsWatcher(n),
		mostLearnt(n),
		failedLookups(n),
		countFindings(findings),
		policyRevisions(networks),
		policyFaults(networks),
		single("ip_masq_policy_errors_total", counter, "Times since boot that a policy could not be loaded.", state.PolicyErrors),
		single("ip_masq_sweep_removals_total", counter, "Leftovers of dead containers removed since boot.", state.SweepRemovals),
		single("ip_masq_drift_repairs_total", counter, "Times since boot that lost or changed rules were put back.", state.DriftRepairs),
		single("ip_masq_last_good_sync_timestamp_seconds", gauge, "When a sync last ended with no fault; 0 if none has since boot.", lastSync),
	), nil
}

func countAttachments(n *inventory.Snapshot) *family {
	f := newFamily("ip_masq_attachments", gauge, "Container interfaces that ip-masq knows.")
	for _, r := range n.Records {
		state, _ := n.Status(r)
		f.add(1, "backend", string(r.Backend), "network", r.Network, "state", state)
	}
	return f
}

// countFlows gives no samples, rather than zeros, where the kernel cannot tell.
func countFlows(n *inventory.Snapshot) (*family, *flows.PortUse, error) {
	type series struct {
		network string
		verdict policy.Verdict
	}
	counts := map[series]uint64{}
	for _, r := range n.Records {
		for _, verdict := range []policy.Verdict{policy.Keep, policy.Masquerade, policy.FixedSource} {
			counts[series{r.Network, verdict}] = 0
		}
	}
	f := newFamily("ip_masq_flows", gauge, "Connections from containers that conntrack holds now.")
	use := flows.NewPortUse()
	if len(n.Records) == 0 && n.State.Paths == nil {
		return f, use, nil
	}
	err := flows.Each(n, func(flow flows.Flow) {
		counts[series{flow.Network, flow.Verdict}]++
		use.Count(&flow)
	})
	if errors.Is(err, conntrack.ErrUnsupported) {
		return f, nil, nil
	}
	for s, count := range counts {
		f.add(count, "network", s.network, "verdict", string(s.verdict))
	}
	return f, use, err
}

func gatewayStates(exits []inventory.Exit) *family {
	f := newFamily("ip_masq_gateway_up", gauge, "1 while that gateway node answers this node's probes. On the gateway node itself, 1 while its check passes.")
	for _, e := range exits {
		if e.Candidate == e.Node.Address && !links.IsLocal(e.Candidate) {
			continue // a former holder is known by no address of its own
		}
		isUp := e.State != inventory.Silent && e.State != inventory.Withheld
		f.add(oneIf(isUp), "family", fmt.Sprint("ipv", e.Family), "gateway", e.Gateway, "gateway_node", cmp.Or(e.Candidate, e.Node.Address).String())
	}
	return f
}

// floatingHolders is empty for a nil layout.
func floatingHolders(l *egress.Layout) *family {
	f := newFamily("ip_masq_gateway_holder", gauge, "1 while this node holds a gateway's floating address, and 0 while it stands by.")
	for _, t := range cmp.Or(l, &egress.Layout{}).Served() {
		if t.Floats {
			f.add(oneIf(links.IsLocal(t.Local)), "address", t.Local.String(), "gateway", t.Gateway)
		}
	}
	return f
}

// countFindings gives zeros for each check that has run.
func countFindings(findings []doctor.Finding) *family {
	f := newFamily("ip_masq_findings", gauge, "Warnings and faults that doctor and the agent last found.")
	for _, finding := range findings {
		for _, level := range []doctor.Level{doctor.Warning, doctor.Fault} {
			f.add(oneIf(finding.Level == level), "check", finding.Check, "level", string(level))
		}
	}
	return f
}

func policyRevisions(networks []inventory.Network) *family {
	f := newFamily("ip_masq_policy_info", gauge, "Always 1. The revision label is a digest of the policy that a new container gets.")
	for _, network := range networks {
		if network.Current != nil {
			f.add(1, "network", network.Name, "revision", network.Current.ID)
		}
	}
	return f
}

func policyFaults(networks []inventory.Network) *family {
	f := newFamily("ip_masq_policy_fault", gauge, "1 while a network's policy files are bad.")
	for _, network := range networks {
		f.add(oneIf(network.Fault != nil), "network", network.Name)
	}
	return f
}

func oneIf(condition bool) uint64 {
	if condition {
		return 1
	}
	return 0
}
