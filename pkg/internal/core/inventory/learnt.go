package inventory

import "ip-masq/pkg/internal/rules/backend"

// PauseLearning keeps the watcher from changing the learnt sets until resume is called. Its
// commits would also cut into our listings. On a node with no hosts it does nothing.
func (inv *Inventory) PauseLearning() (resume func()) {
	if inv.State.DNS.Content == "" {
		return func() {}
	}
	return inv.Revisions.Learnt.Pause()
}

// Watcher says whether a watcher learns the addresses of hosts.
func (h Host) Watcher() backend.WatcherState {
	kernel := h.OpenKernel(backend.Access{Probes: &backend.Probes{}, ReadOnly: true})
	defer kernel.Close()
	return kernel.DNS(h.Records.Dir).Watcher()
}
