package config

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// content is what a document turned out to hold. More is greater.
type content int

const (
	blank content = iota
	// foreign is a Kubernetes object with no policy in it.
	foreign
	// blankPolicy is a ConfigMap's or a chart's place for one, left empty.
	blankPolicy
	settings
)

// readDocument reads settings that stand bare, in a ConfigMap or in Helm values.
func (r *reader) readDocument(tree *yaml.Node, depth int) (content, error) {
	whole := field{key: wholeDocument, node: tree}
	members, err := r.members(whole, depth)
	if err != nil || whole.null() {
		return blank, err
	}
	if isManifest(members) {
		return r.readManifest(members, depth)
	}
	held, err := r.readValues(members, depth)
	if err != nil {
		return blank, err
	}
	if held == foreign {
		return r.readBare(tree)
	}
	for _, m := range members {
		if slices.ContainsFunc(topKeys, m.named) {
			r.warn(r.At(m.keyNode), quote(m.key)+" is ignored: in Helm values the settings stand under config")
		}
	}
	return held, nil
}

func (r *reader) readBare(tree *yaml.Node) (content, error) { return settings, r.readSettings(tree) }

// isManifest wants two of a Kubernetes object's keys: excerpts often lack one.
func isManifest(members []field) bool {
	signs := 0
	for _, name := range []string{"apiVersion", "kind", "metadata", "data", "spec"} {
		if _, ok := find(members, name); ok {
			signs++
		}
	}
	return signs >= 2
}

func (f field) named(name string) bool { return strings.EqualFold(f.key, name) }

func find(members []field, name string) (field, bool) {
	if i := slices.IndexFunc(members, func(f field) bool { return f.named(name) }); i >= 0 {
		return members[i], true
	}
	return field{}, false
}

// findOnce is find for a key that leads to settings, where a second would be lost.
func (r *reader) findOnce(members []field, is func(field) bool) (found field, ok bool, err error) {
	for _, m := range members {
		if !is(m) {
			continue
		}
		if ok {
			return field{}, false, r.repeatedKey(m.key, found.keyNode, m.keyNode)
		}
		found, ok = m, true
	}
	return found, ok, nil
}

func (r *reader) readManifest(members []field, depth int) (content, error) {
	held, kind := foreign, "ConfigMap"
	if f, ok := find(members, "kind"); ok {
		kind = f.text()
	}
	name, err := r.manifestName(members)
	if err != nil {
		return blank, err
	}
	body, ok, err := r.findOnce(members, func(f field) bool { return f.named("data") || f.named("items") || f.named("spec") })
	switch {
	case !ok:
	case body.named("spec"):
		search := valuesSearch{reader: r, ownChart: strings.Contains(strings.ToLower(name), OurConfigMap)}
		return search.inValue(body, depth)
	case strings.EqualFold(kind, "ConfigMap"):
		return r.openConfigMap(withoutHash(name), body, depth)
	case strings.EqualFold(kind, "List"), strings.EqualFold(kind, "ConfigMapList"):
		err = r.eachItem(body, func(item field) error {
			inItem, err := r.readDocument(item.node, depth+1)
			held = max(held, inItem)
			return err
		})
	}
	return held, err
}

func (r *reader) manifestName(members []field) (string, error) {
	metadata, ok := find(members, "metadata")
	if !ok || metadata.node.Kind != yaml.MappingNode {
		return "", nil
	}
	members, err := r.members(metadata, 0)
	if name, ok := find(members, "name"); ok {
		return name.text(), nil
	}
	return "", err
}

// readWrapped reads settings that are the value of a key: an object, or a
// string that holds a whole file.
func (r *reader) readWrapped(f field, readTree func(*yaml.Node) (content, error)) (content, error) {
	read := func(tree *yaml.Node) (content, error) {
		if (field{node: tree}).null() {
			return blankPolicy, nil
		}
		return readTree(tree)
	}
	if f.null() || f.node.Kind != yaml.ScalarNode {
		return read(f.node)
	}
	held, err := r.readText(f, read)
	return max(held, blankPolicy), err
}

// readText calls read for each document of a file that is the value of a key.
func (r *reader) readText(f field, read func(*yaml.Node) (content, error)) (content, error) {
	if err := r.charge(f.node, slowCost); err != nil {
		return blank, err
	}
	outer := r.Position
	defer func() { r.Position = outer }()
	r.Position = outer.Inside(f.node)
	trees, err := r.parse([]byte(f.node.Value))
	if err != nil {
		return blank, err
	}
	held := blank
	for _, tree := range trees {
		inTree, err := read(tree)
		if err != nil {
			return blank, err
		}
		held = max(held, inTree)
	}
	return held, nil
}
