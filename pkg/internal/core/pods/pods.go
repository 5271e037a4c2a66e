// Package pods tells a container's policy what only the cluster knows: the labels
// of its pod, namespace and node, and the ranges of all Nodes.
//
// The labels go into its record, and the ranges into a copy that the node's containers
// share, so its rules can be checked and made again whatever the cluster has become.
package pods

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/revisions"
)

// NoRanges is what to tell of a container that does without the cluster's ranges.
const NoRanges = "kubernetes-pods and kubernetes-nodes are empty until ip-masq-kube has listed the cluster's Nodes"

// ErrUnknown is wrapped, beside refusal.NotYet, by each error that time may mend.
var ErrUnknown = errors.New("not known on this node yet")

type unknownError struct{ refused error }

func (e unknownError) Error() string   { return e.refused.Error() }
func (e unknownError) Unwrap() []error { return []error{e.refused, ErrUnknown} }

func unknown(what string, cause error) error {
	remedy := "ip-masq-kube, in the DaemonSet, brings them: check that it runs on this node and reaches the API server"
	if cause != nil {
		remedy = cause.Error()
	}
	return unknownError{refusal.New(refusal.NotYet, what+" are "+ErrUnknown.Error(), remedy)}
}

// Describe returns c with all that the settings need of today's cluster. For
// what the store lacks, c keeps what it has. It is an error if labels that
// could change c's workload are unknown, unless c is a static pod: the API
// server may be waiting for that one.
func Describe(store *revisions.Store, s *config.Settings, c config.Container) (config.Container, error) {
	c = recognize(store.Cluster(), c)
	c, _ = withRanges(store, s, c) // RequireRanges tells of it
	if !c.IsPod() || !s.HasSelectors() {
		c.Labels = nil
		return c, nil
	}
	from, name := store.Cluster(), c.Identity()
	labels, faults := config.Labels{}, map[config.Object]error{}
	maps.Copy(labels, c.Labels)
	for object, read := range map[config.Object]func() (facts.Labels, error){
		config.Pod: func() (facts.Labels, error) {
			return from.Pod(facts.PodID{UID: c.PodUID(), Namespace: name.Namespace, Name: name.Name})
		},
		config.Namespace: func() (facts.Labels, error) { return from.Namespace(name.Namespace) },
		config.Node:      from.Node,
	} {
		var today facts.Labels
		if today, faults[object] = read(); today != nil {
			labels[object] = today
		}
	}
	c.Labels = labels
	if doubt := s.Choose(c).Doubt; doubt != nil && !c.IsStaticPod() {
		what := fmt.Sprintf("the %s's labels, which the %s at %s needs for %q,", doubt.Of, doubt.Of.Key(), config.Place(doubt.Origin), name.Qualified())
		return c, unknown(what, faults[doubt.Of])
	}
	return c, nil
}

// recognize makes a pod of a container that has only a pod's name, on a node of a cluster.
func recognize(from facts.Cluster, c config.Container) config.Container {
	if !c.HasOnlyPodName() || !from.HasKube() {
		return c
	}
	c.ByName = true
	// kubelet ends a static pod's name with the Node's.
	if node := from.NodeName(); node != "" && strings.HasSuffix(c.Identity().Name, "-"+node) {
		c.Static = true
	}
	return c
}

// NeedsRanges reports whether c is to have the cluster's ranges. Those that the
// policy does not name, and only masquerade: auto implies, need a node with ip-masq-kube.
func NeedsRanges(store *revisions.Store, s *config.Settings, c config.Container) bool {
	return s.NeedsRanges(c) && (s.NamesCluster || c.RangesID != "" || store.Cluster().HasKube())
}

func withRanges(store *revisions.Store, s *config.Settings, c config.Container) (config.Container, error) {
	if !NeedsRanges(store, s, c) {
		c.RangesID, c.Ranges = "", nil
		return c, nil
	}
	known, err := store.RangesKnown()
	if known {
		c.RangesID = config.RangesInForce
	}
	return store.WithRanges(c), err
}

// RequireRanges returns an error if c is a pod of the API server's and the ranges that it needs are unknown.
func RequireRanges(store *revisions.Store, s *config.Settings, c config.Container) error {
	c, cause := withRanges(store, s, recognize(store.Cluster(), c))
	if c.Ranges != nil || !c.IsPod() || c.IsStaticPod() || !NeedsRanges(store, s, c) {
		return nil
	}
	return unknown("the ranges of kubernetes-pods and kubernetes-nodes", cause)
}
