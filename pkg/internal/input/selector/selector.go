// Package selector is Kubernetes' label selectors, without the libraries that
// would slow every container's start. A test holds it to apimachinery's.
package selector

import (
	"slices"
	"strings"
)

// Selector holds when all its requirements do, so an empty one always holds.
type Selector []Requirement

// Requirement is an item of matchExpressions. One of matchLabels is an In with one value.
type Requirement struct {
	Key      string
	Operator Operator
	Values   []string
}

// Operator relates a label to a requirement's values.
type Operator string

// The operators. NotIn also holds where the label is absent.
const (
	In           Operator = "In"
	NotIn        Operator = "NotIn"
	Exists       Operator = "Exists"
	DoesNotExist Operator = "DoesNotExist"
)

// Matches reports whether an object with these labels is selected.
func (s Selector) Matches(labels map[string]string) bool {
	return !slices.ContainsFunc(s, func(r Requirement) bool { return !r.holds(labels) })
}

func (r Requirement) holds(labels map[string]string) bool {
	value, present := labels[r.Key]
	switch r.Operator {
	case In:
		return present && slices.Contains(r.Values, value)
	case NotIn:
		return !present || !slices.Contains(r.Values, value)
	case Exists:
		return present
	case DoesNotExist:
		return !present
	}
	return false
}

// Includes reports whether s surely selects all that narrow does.
func (s Selector) Includes(narrow Selector) bool {
	return !slices.ContainsFunc(s, func(wide Requirement) bool { return !slices.ContainsFunc(narrow, wide.includes) })
}

func (r Requirement) includes(narrow Requirement) bool {
	if r.Key != narrow.Key {
		return false
	}
	switch narrow.Operator {
	case In:
		return !slices.ContainsFunc(narrow.Values, func(value string) bool { return !r.holds(map[string]string{r.Key: value}) })
	case DoesNotExist:
		return r.holds(nil)
	case NotIn:
		return r.Operator == NotIn && !slices.ContainsFunc(r.Values, func(value string) bool { return !slices.Contains(narrow.Values, value) })
	case Exists:
	}
	return r.Operator == narrow.Operator
}

// String is the selector as kubectl's -l takes it; "{}" for an empty one.
func (s Selector) String() string {
	if len(s) == 0 {
		return "{}"
	}
	parts := make([]string, len(s))
	for i, r := range s {
		switch {
		case r.Operator == Exists:
			parts[i] = r.Key
		case r.Operator == DoesNotExist:
			parts[i] = "!" + r.Key
		case r.Operator == In && len(r.Values) == 1:
			parts[i] = r.Key + "=" + r.Values[0]
		default:
			parts[i] = r.Key + " " + strings.ToLower(string(r.Operator)) + " (" + strings.Join(r.Values, ",") + ")"
		}
	}
	return strings.Join(parts, ",")
}
