package metrics

import (
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/rules/backend"
)

// hostsWatcher has no sample while no container's policy has hosts.
func hostsWatcher(n *inventory.Snapshot) *family {
	f := newFamily("ip_masq_hosts_watcher_up", gauge, "1 while sync --watch learns the addresses of hosts.")
	if n.State.DNS.Content != "" {
		f.add(oneIf(n.Host().Watcher() == backend.Alive))
	}
	return f
}

func mostLearnt(n *inventory.Snapshot) *family {
	f := newFamily("ip_masq_hosts_most_addresses", gauge, "The most addresses that one container knows for hosts, of 4096.")
	if n.State.DNS.Content == "" {
		return f
	}
	most := map[string]int{}
	for _, r := range n.Live {
		most[r.Network] = max(most[r.Network], n.Policies().Learnt.Count(r.Key()))
	}
	for network, count := range most {
		f.add(uint64(count), "network", network)
	}
	return f
}

func failedLookups(n *inventory.Snapshot) *family {
	f := newFamily("ip_masq_hosts_failed_lookups_total", counter, "DNS replies for hosts that sync --watch dropped: at a container's limit, or for an error.")
	if n.State.DNS.Content != "" {
		status := n.Policies().Learnt.Status()
		f.add(status.AtLimit, "reason", "limit")
		f.add(status.NotStored, "reason", "error")
	}
	return f
}
