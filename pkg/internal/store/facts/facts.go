// Package facts is the home of what changes at run time and decides containers' rules: whether
// a network is served, the cluster's labels, its ranges, and the Nodes that gateways select.
// Each is JSON with a version, under dataDir. Files are replaced whole, so they need no lock to
// read, and they outlast a reboot.
//
// It links no Kubernetes library, which would slow every container's start.
package facts

// Store is a dataDir. Methods that write need the node lock.
type Store struct{ Dir string }

// Paths names the files whose every change calls for a sync. Labels are not among
// them: most of their changes concern no container.
func (s Store) Paths() []string {
	return []string{s.servedPath(), s.Cluster().RangesPath(), s.Cluster().path(selectedFolder)}
}
