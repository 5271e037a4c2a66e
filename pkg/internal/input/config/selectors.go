package config

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/internal/input/selector"
)

var (
	selectorKeys   = []string{"matchLabels", "matchExpressions"}
	expressionKeys = []string{"key", "operator", "values"}
)

func (r *reader) readSelector(f field, of Object, w *Workload) error {
	requirements, err := r.readRequirements(f, "a label selector, as in {matchLabels: {app: web}}; {} selects every pod")
	w.Selectors = append(w.Selectors, Selector{Of: of, Origin: r.At(f.keyNode), Requirements: requirements})
	return err
}

func (r *reader) readRequirements(f field, shape string) (requirements selector.Selector, err error) {
	// Kubernetes takes a null for nothing in some objects, and for everything in others.
	if f.node.Kind != yaml.MappingNode {
		return nil, r.wrongShape(f, shape)
	}
	err = r.eachKnownKey(f, selectorKeys, func(name string, f field) error {
		if name == "matchLabels" {
			return r.readMatchLabels(f, &requirements)
		}
		return r.eachItem(f, func(item field) error {
			requirement, err := r.readExpression(item)
			requirements = append(requirements, requirement)
			return err
		})
	})
	return requirements, err
}

// eachKnownKey is eachKey where to ignore a key would select too much.
func (r *reader) eachKnownKey(object field, known []string, read func(name string, f field) error) error {
	members, err := r.members(object, 0)
	if err != nil {
		return err
	}
	for _, m := range members {
		if !slices.ContainsFunc(known, func(name string) bool { return strings.EqualFold(name, m.key) }) {
			remedy := "here the keys are " + strings.Join(known, ", ")
			if meant, near := nearMiss(m.key, known); near {
				remedy = "did you mean " + meant + "?"
			}
			return invalid(r.At(m.keyNode), fmt.Sprintf("unknown key %s in %s", quote(m.key), object.key), remedy)
		}
	}
	return r.eachKey(object, known, read)
}

func (r *reader) readMatchLabels(f field, requirements *selector.Selector) error {
	members, err := r.members(f, 0)
	if err != nil {
		return err
	}
	seen := map[string]*yaml.Node{}
	for _, m := range members {
		key, err := r.readLabelText(field{key: f.key + " key", node: m.keyNode}, selector.CheckKey)
		if err != nil {
			return err
		}
		if first := seen[key]; first != nil {
			return r.repeatedKey(key, first, m.keyNode)
		}
		seen[key], m.key = m.keyNode, f.key+"."+key
		value, err := r.readLabelText(m, selector.CheckValue)
		if err != nil {
			return err
		}
		*requirements = append(*requirements, selector.Requirement{Key: key, Operator: selector.In, Values: []string{value}})
	}
	return nil
}

func (r *reader) readExpression(item field) (q selector.Requirement, err error) {
	err = r.eachKnownKey(item, expressionKeys, func(name string, f field) (err error) {
		switch name {
		case "key":
			q.Key, err = r.readLabelText(f, selector.CheckKey)
		case "operator":
			_, err = r.readLabelText(f, func(text string) (err error) {
				q.Operator, err = selector.ParseOperator(text)
				return err
			})
		default:
			q.Values, err = r.readLabelValues(f)
		}
		return err
	})
	switch at := r.At(item.node); {
	case err != nil:
		return q, err
	case q.Key == "" || q.Operator == "":
		return q, invalid(at, item.key+" needs a key and an operator", "write it as in {key: app, operator: In, values: [web]}")
	case q.Operator.TakesValues() && len(q.Values) == 0:
		return q, invalid(at, fmt.Sprintf("%s has the operator %s and no values", item.key, q.Operator), "add one or more, or use Exists or DoesNotExist")
	case !q.Operator.TakesValues() && len(q.Values) > 0:
		return q, invalid(at, fmt.Sprintf("%s has the operator %s and values", item.key, q.Operator), "remove them, or use In or NotIn")
	}
	return q, nil
}

// readLabelValues does without eachItem, since "" is a value that a label may have.
func (r *reader) readLabelValues(f field) (values []string, err error) {
	items := f.node.Content
	if f.node.Kind != yaml.SequenceNode && !f.null() {
		items = []*yaml.Node{f.node}
	}
	for _, node := range items {
		if node, err = r.visit(node); err != nil {
			return nil, err
		}
		value, err := r.readLabelText(field{key: f.key, node: node}, selector.CheckValue)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

// readLabelText takes the text as it is written, so that 1.10 and no stay what they are.
func (r *reader) readLabelText(f field, check func(string) error) (string, error) {
	if f.null() || f.node.Kind != yaml.ScalarNode {
		return "", r.wrongShape(f, `one word; "" is the empty value, and several values go under matchExpressions`)
	}
	if err := check(f.node.Value); err != nil {
		return "", badValue(r.At(f.node), f.key, f.node.Value, err.Error())
	}
	r.warnIfHelmRewrites(f)
	return f.node.Value, nil
}
