package agent

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/nodestatus"
)

// standing is what the node's records said when they, or the policy files, last changed.
type standing struct {
	policy    nodestatus.PolicyState
	revisions []string
	pods      int
	served    []egress.Tunnel

	state string
}

// refresh reads all records, which it does only after a change. files is the state of the policy's.
func (s *standing) refresh(dataDir, files string) error {
	state := files + stateOf([]string{filepath.Join(dataDir, "state.json"), filepath.Join(dataDir, "attachments"), filepath.Join(dataDir, "policies")})
	if state == s.state {
		return nil
	}
	*s = standing{policy: nodestatus.Pending}
	n, err := inventory.Read(dataDir, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	networks, err := n.Networks()
	if err != nil {
		return err
	}
	s.policy, s.state = policyState(n, networks), state
	for _, network := range networks {
		if network.Current != nil {
			s.revisions = append(s.revisions, fmt.Sprintf("%.8s", network.Current.ID))
		}
	}
	pods := map[string]bool{}
	for _, r := range n.Live {
		pods[r.ContainerID] = true
	}
	if s.pods = len(pods); n.State.Paths != nil {
		s.served = n.State.Paths.Served()
	}
	return nil
}

// policyState is InForce once a sync has taken the files up, and has moved every pod to them.
func policyState(n *inventory.Snapshot, networks []inventory.Network) nodestatus.PolicyState {
	if slices.ContainsFunc(networks, func(network inventory.Network) bool { return network.Fault != nil }) {
		return nodestatus.Rejected
	}
	for _, network := range networks {
		if !n.Policies().IsLastGood(network.Name, network.Current) {
			return nodestatus.Pending
		}
	}
	for _, r := range n.Live {
		if today, err := n.Today(r); err != nil || today.ID != r.Revision {
			return nodestatus.Pending
		}
	}
	// The records and the mark come before the rules.
	if n.State.Unfinished {
		return nodestatus.Pending
	}
	return nodestatus.InForce
}

func (s *standing) row(failure error, troubles []nodestatus.Trouble) nodestatus.Row {
	var gateways, holds, faults, messages []string
	for _, t := range s.served {
		gateways = append(gateways, t.Gateway)
		if t.Floats && links.IsLocal(t.Node.Address) {
			holds = append(holds, t.Node.Address.String())
		}
	}
	for _, t := range troubles {
		if t.Check != "" {
			faults, messages = append(faults, t.Check), append(messages, t.Line())
		}
	}
	row := nodestatus.Row{
		Policy: s.policy, Revision: listed(s.revisions), Pods: s.pods,
		Gateways: listed(gateways), Holds: listed(holds), Faults: listed(faults), Messages: messages,
	}
	switch _, isPolicy := errors.AsType[*config.Error](failure); {
	case errors.Is(failure, errUpdating):
		row.Policy = nodestatus.Pending
	case isPolicy:
		row.Policy = nodestatus.Rejected
	case failure != nil:
		row.Policy = nodestatus.NotInstalled
	}
	return row
}

func listed(items []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(items))), ",")
}
