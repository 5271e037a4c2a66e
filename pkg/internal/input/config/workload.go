package config

import (
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/input/selector"
	"ip-masq/pkg/policy"
)

// Workload is the policy of the containers that meet all its conditions and selectors.
type Workload struct {
	Match []Condition
	// Selectors are for Kubernetes' pods alone.
	Selectors     []Selector
	Lists         policy.Lists
	SNAT          []policy.SNAT
	RandomFully   Option[bool]
	AllowRequests Allowance
	Origin        policy.Origin
}

// Condition holds when the container has Key, with a value that fits one of Globs.
type Condition struct {
	Key   string
	Globs []string
}

// Selector is a podSelector, namespaceSelector or nodeSelector.
type Selector struct {
	Of           Object
	Requirements selector.Selector
	Origin       policy.Origin
}

// Object is what a selector looks at.
type Object string

// The objects.
const (
	Pod       Object = "pod"
	Namespace Object = "namespace"
	Node      Object = "node"
)

// Key returns the setting that selects by the object's labels.
func (o Object) Key() string { return string(o) + "Selector" }

// Labels holds those of a pod, its namespace and its node. An object that is not known is absent.
type Labels map[Object]map[string]string

// Equal reports whether both know the same.
func (l Labels) Equal(other Labels) bool { return maps.EqualFunc(l, other, maps.Equal) }

// Choice is the entry of workloads that a container has.
type Choice struct {
	// Workload is the first that is known to match, or nil.
	Workload *Workload
	// Doubt is set if an earlier one may match, by labels that are not known.
	Doubt *Selector
}

// Choose finds c's entry of workloads.
func (s *Settings) Choose(c Container) (choice Choice) {
	for i := range s.Workloads {
		switch failed, doubt := s.Workloads[i].try(c); {
		case failed:
		case doubt == nil:
			choice.Workload = &s.Workloads[i]
			return choice
		case choice.Doubt == nil:
			choice.Doubt = doubt
		}
	}
	return choice
}

// Workload returns the first entry of workloads that is known to match c, or nil.
func (s *Settings) Workload(c Container) *Workload { return s.Choose(c).Workload }

// HasSelectors reports whether any workload goes by labels.
func (s *Settings) HasSelectors() bool {
	return slices.ContainsFunc(s.Workloads, func(w Workload) bool { return len(w.Selectors) > 0 })
}

// try reports whether what is known rules c out, and if not, a selector that cannot be judged.
func (w *Workload) try(c Container) (failed bool, doubt *Selector) {
	if slices.ContainsFunc(w.Match, func(condition Condition) bool { return !condition.holds(&c) }) {
		return true, nil
	}
	for i, s := range w.Selectors {
		switch labels, known := c.Labels[s.Of]; {
		case !c.IsPod(), known && !s.Requirements.Matches(labels):
			return true, nil
		case !known && len(s.Requirements) > 0 && doubt == nil:
			doubt = &w.Selectors[i]
		}
	}
	return false, doubt
}

func (c Condition) holds(container *Container) bool {
	value, present := container.value(c.Key)
	return present && slices.ContainsFunc(c.Globs, func(glob string) bool {
		matched, _ := matchGlob(glob, value) // the glob was checked when it was read
		return matched
	})
}

// matchGlob hides slashes from path.Match, whose * would stop at one. The IDs
// of Nomad's periodic and dispatched jobs hold a slash.
func matchGlob(glob, value string) (bool, error) {
	return path.Match(strings.ReplaceAll(glob, "/", "\x00"), strings.ReplaceAll(value, "/", "\x00"))
}

// Reasons lists what c has that the workload asks for. It is for a container that matches.
func (w *Workload) Reasons(c Container) []string {
	reasons := []string{}
	for _, condition := range w.Match {
		value, _ := c.value(condition.Key)
		reasons = append(reasons, condition.Key+" is "+strconv.Quote(value))
	}
	for _, s := range w.Selectors {
		if len(s.Requirements) == 0 {
			reasons = append(reasons, s.Of.Key()+" takes every pod")
		} else {
			reasons = append(reasons, "the "+string(s.Of)+"'s labels fit "+s.Requirements.String())
		}
	}
	return reasons
}
