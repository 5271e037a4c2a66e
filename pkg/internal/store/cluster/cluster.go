// Package cluster is the earlier name of a part of store/facts.
package cluster

import "ip-masq/pkg/internal/store/facts"

// Store is the cluster's folder.
type Store = facts.Cluster

// Open returns it for a dataDir.
func Open(dataDir string) Store { return facts.Store{Dir: dataDir}.Cluster() }
