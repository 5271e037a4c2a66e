package inventory

import (
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/netfilter"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Host is a node's files and its kernel. It is not for concurrent use.
type Host struct {
	Records    records.Store
	Revisions  *revisions.Store
	Facts      facts.Store
	Logs       logging.Logs
	Stack      links.Stack
	OpenKernel func(backend.Access) backend.Kernel
	SharedLock string
	// Conflists reads the runtimes' usual folders.
	Conflists func() []conflist.Network
}

// NewHost returns the real node whose records are in dataDir. It touches nothing.
func NewHost(dataDir string, logs logging.Logs) Host {
	return Host{
		Records: records.Store{Dir: dataDir, Log: logs.Own}, Revisions: revisions.Open(dataDir), Facts: facts.Store{Dir: dataDir}, Logs: logs,
		Stack: links.Kernel{}, OpenKernel: netfilter.Open, Conflists: conflist.Configured, SharedLock: nodelock.SharedPath,
	}
}

// networks returns those with a last good policy that still have a record or a
// conflist, or that make this node a gateway. paths may be nil.
func (h Host) networks(all []*records.Record, paths *egress.Layout) ([]string, error) {
	marked, err := h.Revisions.Networks()
	// Nomad's conflist is in no file. An engine has none, and its default network stands for it until uninstall.
	inUse := map[string]bool{revisions.NodeNetwork: true, names.Docker.DefaultNetwork(): true, names.Podman.DefaultNetwork(): true}
	if rev, err := h.Revisions.LastGood("nomad"); err == nil {
		inUse["nomad"] = rev.Wrapped
	}
	for _, r := range all {
		inUse[r.Network] = true
	}
	if slices.ContainsFunc(marked, func(name string) bool { return !inUse[name] }) {
		for _, n := range h.Conflists() {
			inUse[n.Name] = true
		}
	}
	return slices.DeleteFunc(marked, func(name string) bool { return !inUse[name] && !h.MakesGateway(name, paths) }), err
}

// MakesGateway reports whether a network's last good policy names this node in a gateway.
// Other nodes then rely on it, though it has no container and its conflist is out of sight.
func (h Host) MakesGateway(network string, paths *egress.Layout) bool {
	rev, err := h.Revisions.LastGood(network)
	if err != nil {
		return false
	}
	isThisNode := func(addr netip.Addr) bool { return slices.Contains(paths.Addresses(), addr) || links.IsLocal(addr) }
	gateways := h.Revisions.Cluster().WithNodes(&rev.Settings.Egress, paths).Gateways
	return slices.ContainsFunc(gateways, func(g egress.Gateway) bool { return slices.ContainsFunc(g.Members(), isThisNode) })
}
