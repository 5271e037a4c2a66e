package config

import (
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/internal/input/config/document"
	"ip-masq/pkg/policy"
)

// reader walks documents into one Source. It knows shapes: objects, lists and
// single values. What the keys mean is in keys.go.
type reader struct {
	document.Position
	parser     document.Parser
	source     Source
	inConflist bool
	// keys and doubtful are those of the file being read.
	keys     map[string]KeyCount
	doubtful []configMap
	// cost is spent over all documents, so that many small bombs do no more harm than one.
	cost int
}

// field is a value with the key that leads to it, such as snat[0].to.
type field struct {
	key  string
	node *yaml.Node
	// keyNode is where an object's member was named; nil for others.
	keyNode *yaml.Node
}

func (f field) null() bool { return f.node.Kind == yaml.ScalarNode && f.node.Tag == document.NullTag }

func (f field) text() string { return strings.TrimSpace(f.node.Value) }

func (r *reader) warn(at policy.Origin, message string) {
	switch count := len(r.source.Warnings); {
	case count < maxWarnings:
		r.source.Warnings = append(r.source.Warnings, Warning{Origin: at, Message: message})
	case count == maxWarnings:
		r.source.Warnings = append(r.source.Warnings, Warning{Origin: at, Message: "further warnings are left out"})
	}
}

func (r *reader) parse(text []byte) ([]*yaml.Node, error) {
	trees, fault := r.parser.Parse(text)
	if fault != nil {
		return nil, r.refuse(fault)
	}
	return trees, nil
}

func (r *reader) refuse(fault *document.Fault) error {
	return invalid(r.Line(fault.Line), fault.Message, fault.Remedy)
}

// charge is what stops alias bombs.
func (r *reader) charge(node *yaml.Node, cost int) error {
	if r.cost += cost; r.cost > maxCost {
		return invalid(r.At(node), "too much to read, with each alias expanded", "use fewer aliases, and remove what is not policy")
	}
	return nil
}

// visit follows an alias and charges for the value.
func (r *reader) visit(node *yaml.Node) (*yaml.Node, error) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if err := r.charge(node, nodeCost+len(node.Value)); err != nil {
		return nil, err
	}
	if node.Style&yaml.TaggedStyle != 0 && !slices.Contains([]string{"!!str", "!!int", "!!bool", "!!seq", "!!map", document.NullTag}, node.Tag) {
		return nil, invalid(r.At(node), "unknown YAML tag "+quote(node.Tag), "remove it: nothing is included or negated here; an exception goes in the other list")
	}
	return node, nil
}

func (r *reader) wrongShape(f field, want string) error {
	found := quote(f.text())
	switch {
	case f.node.Kind == yaml.MappingNode:
		found = "an object"
		if len(f.node.Content) > 0 && f.node.Content[0].Kind == yaml.ScalarNode {
			found += " with the key " + quote(f.node.Content[0].Value)
		}
	case f.node.Kind == yaml.SequenceNode:
		found = "a list"
	case f.null():
		found = "empty"
	}
	return invalid(r.At(f.node), fmt.Sprintf("%s is %s", f.key, found), "use "+want)
}

// members returns an object's own members, then those it inherits through <<.
func (r *reader) members(object field, depth int) ([]field, error) {
	switch {
	case object.null():
		return nil, nil
	case object.node.Kind != yaml.MappingNode:
		return nil, r.wrongShape(object, `keys with values, as in "key: value"`)
	case depth > document.MaxDepth:
		return nil, r.refuse(document.TooDeep(object.node.Line))
	}
	var members, inherited []field
	for pair := range slices.Chunk(object.node.Content, 2) {
		key, err := r.visit(pair[0])
		if err != nil {
			return nil, err
		}
		value, err := r.visit(pair[1])
		if err != nil {
			return nil, err
		}
		member := field{key: strings.TrimSpace(key.Value), node: value, keyNode: key}
		switch {
		case key.Kind != yaml.ScalarNode:
			return nil, invalid(r.At(key), "a key of "+object.key+" is not a word", "fill in any {{ template }}: nothing is expanded here")
		case key.Tag != "!!merge":
			members = append(members, member)
		default:
			if inherited, err = r.inherit(inherited, member, depth); err != nil {
				return nil, err
			}
		}
	}
	return appendUnnamed(members, inherited), nil
}

func (r *reader) inherit(inherited []field, merge field, depth int) ([]field, error) {
	err := r.eachItem(merge, func(parent field) error {
		members, err := r.members(parent, depth+1)
		inherited = append(inherited, members...)
		r.cost += nodeCost * len(members)
		return err
	})
	return inherited, err
}

// appendUnnamed adds each inherited member whose key is not there yet.
func appendUnnamed(members, inherited []field) []field {
	if len(inherited) == 0 {
		return members
	}
	named := map[string]bool{}
	for _, m := range members {
		named[strings.ToLower(m.key)] = true
	}
	for _, m := range inherited {
		if key := strings.ToLower(m.key); !named[key] {
			named[key] = true
			members = append(members, m)
		}
	}
	return members
}

// eachKey calls read for each member of object, under its spelling in known.
func (r *reader) eachKey(object field, known []string, read func(name string, f field) error) error {
	members, err := r.members(object, 0)
	if err != nil {
		return err
	}
	seen := make([]*yaml.Node, len(known))
	for _, m := range members {
		i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, m.key) })
		switch {
		case i < 0:
			err = r.unknownKey(object, m, known)
		case seen[i] != nil:
			err = r.repeatedKey(known[i], seen[i], m.keyNode)
		default:
			seen[i] = m.keyNode
			if m.key = known[i]; object.key != wholeDocument {
				m.key = object.key + "." + m.key
			}
			r.countKey(object, known[i], m.keyNode, true)
			err = read(known[i], m)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) repeatedKey(name string, first, second *yaml.Node) error {
	return invalid(r.At(second), fmt.Sprintf("the key %s is given twice (first at %s)", quote(name), Place(r.At(first))), "give it once, with all its items")
}

func (r *reader) unknownKey(object, m field, known []string) error {
	at, message := r.At(m.keyNode), "unknown key "+quote(m.key)
	if object.key != wholeDocument {
		message += " in " + object.key
	} else if m.key == "$schema" || r.inConflist && belongsToCNI(m.key) {
		return nil
	}
	if err := r.charge(m.keyNode, slowCost); err != nil {
		return err
	}
	if meant, near := nearMiss(m.key, known); near {
		return invalid(at, message, "did you mean "+meant+"?")
	}
	if slices.ContainsFunc(topKeys, func(name string) bool { return strings.EqualFold(name, m.key) }) {
		return invalid(at, message, "move it to the top level; here the keys are "+strings.Join(known, ", "))
	}
	// A colon with no space after it makes key and value one word.
	if name, _, glued := strings.Cut(m.key, ":"); glued {
		if meant, near := nearMiss(name, known); near {
			return invalid(at, message, "put a space after "+meant+":")
		}
	}
	r.countKey(object, m.key, m.keyNode, false)
	r.warn(at, message+" is ignored")
	return nil
}

// eachItem calls read for each item of a list. A lone value is a list of one.
func (r *reader) eachItem(list field, read func(field) error) error {
	switch {
	case list.null():
		return nil
	case list.node.Kind != yaml.SequenceNode:
		return read(list)
	}
	for i, node := range list.node.Content {
		node, err := r.visit(node)
		if err != nil {
			return err
		}
		item := field{key: list.key + "[" + strconv.Itoa(i) + "]", node: node}
		if item.null() || node.Kind == yaml.ScalarNode && item.text() == "" {
			return invalid(r.At(node), item.key+" is empty", "fill in the item, or remove it")
		}
		if err := read(item); err != nil {
			return err
		}
	}
	return nil
}

// eachWord calls read for each word of a list whose items may themselves hold
// commas. The text of read's error is the remedy.
func (r *reader) eachWord(list field, read func(item field, word string) error) error {
	return r.eachItem(list, func(item field) error {
		if item.node.Kind != yaml.ScalarNode {
			return r.wrongShape(item, `a plain value; quote one that ends in ":", and fill in any {{ template }}`)
		}
		for word := range commaSeparated(item.node.Value) {
			if err := read(item, word); err != nil {
				return badValue(r.At(item.node), item.key, word, err.Error())
			}
			// Ports and interfaces cost rules as ranges do, so they count too.
			if r.source.Ranges++; r.source.Ranges > maxRanges {
				return tooManyRanges(r.At(item.node))
			}
		}
		return nil
	})
}

func commaSeparated(list string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for item := range strings.SplitSeq(list, ",") {
			if item = strings.TrimSpace(item); item != "" && !yield(item) {
				return
			}
		}
	}
}

// noteWritten skips the conflist, which has no lines, and what is inside an snat entry or a gateway.
func (r *reader) noteWritten(key string, at policy.Origin) {
	if key = withoutIndexes(key); !r.inConflist && !strings.Contains(key, "snat.") && !strings.HasPrefix(key, keyGateways+".") {
		r.source.Written = append(r.source.Written, Written{key, at})
	}
}

// readValue sets option from a single value, and leaves it alone for a null.
func readValue[T any](r *reader, f field, option *Option[T], parse func(string) (T, error)) error {
	if f.null() {
		r.warn(r.At(f.node), f.key+" has no value, and is ignored")
		return nil
	}
	if f.node.Kind != yaml.ScalarNode {
		_, remedy := parse("?")
		return r.wrongShape(f, "a single value: "+strings.TrimPrefix(remedy.Error(), "use "))
	}
	value, err := parse(f.text())
	if err != nil {
		return badValue(r.At(f.node), f.key, f.text(), err.Error())
	}
	*option = some(value)
	r.noteWritten(f.key, r.At(f.node))
	return nil
}
