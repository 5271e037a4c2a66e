package cluster

import "os"

// Remove deletes all that is known of the cluster.
func (s Store) Remove() error { return os.RemoveAll(s.Dir) }
