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
	wrapped, ok, err := r.findHelmConfig(members, 0)
	if err != nil {
		return blank, err
	}
	if !ok {
		return settings, r.readSettings(tree)
	}
	for _, m := range members {
		if slices.ContainsFunc(topKeys, m.named) {
			r.warn(r.At(m.keyNode), quote(m.key)+" is ignored: in Helm values the settings stand under config")
		}
	}
	return r.readWrapped(wrapped)
}

// isManifest wants two of a Kubernetes object's keys: excerpts often lack one.
func isManifest(members []field) bool {
	signs := 0
	for _, name := range []string{"apiVersion", "kind", "metadata", "data"} {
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
	body, ok, err := r.findOnce(members, func(f field) bool { return f.named("data") || f.named("items") })
	switch {
	case !ok:
	case strings.EqualFold(kind, "ConfigMap"):
		return r.readConfigMap(body)
	case strings.EqualFold(kind, "List"), strings.EqualFold(kind, "ConfigMapList"):
		err = r.eachItem(body, func(item field) error {
			inItem, err := r.readDocument(item.node, depth+1)
			held = max(held, inItem)
			return err
		})
	}
	return held, err
}

// readConfigMap reads the keys in name order, as it would their mounted files.
func (r *reader) readConfigMap(data field) (content, error) {
	files, err := r.members(data, 0)
	if err != nil {
		return blank, err
	}
	files = slices.DeleteFunc(files, func(f field) bool { return !f.named("config") && !hasPrefixFold(f.key, "ip-masq") })
	slices.SortStableFunc(files, func(a, b field) int { return strings.Compare(a.key, b.key) })
	held := foreign
	for i, file := range files {
		if i > 0 && file.key == files[i-1].key {
			return blank, r.repeatedKey(file.key, files[i-1].keyNode, file.keyNode)
		}
		inFile, err := r.readWrapped(file)
		if err != nil {
			return blank, err
		}
		held = max(held, inFile)
	}
	return held, nil
}

func isAgentSection(f field) bool {
	return f.named("ipMasqAgent") || f.named("ip-masq-agent")
}

// findHelmConfig looks for ipMasqAgent.config, also under the name of a parent
// chart, and for the top-level config of a chart that holds the agent alone.
func (r *reader) findHelmConfig(members []field, depth int) (field, bool, error) {
	const deepestSubchart = 2
	agent, ok, err := r.findOnce(members, isAgentSection)
	if err != nil || ok {
		return r.agentConfig(agent, err)
	}
	if slices.ContainsFunc(members, func(f field) bool { return slices.ContainsFunc(topKeys, f.named) }) {
		return field{}, false, nil
	}
	for _, m := range members {
		if depth == deepestSubchart || m.node.Kind != yaml.MappingNode {
			continue
		}
		inner, err := r.members(m, 0)
		if err != nil {
			return field{}, false, err
		}
		if config, ok, err := r.findHelmConfig(inner, depth+1); ok || err != nil {
			return config, ok, err
		}
	}
	return r.findOnce(members, func(f field) bool { return depth == 0 && f.named("config") })
}

func (r *reader) agentConfig(agent field, err error) (field, bool, error) {
	if err != nil {
		return field{}, false, err
	}
	members, err := r.members(agent, 0)
	if err != nil {
		return field{}, false, err
	}
	if enabled, ok := find(members, "enabled"); ok {
		if on, err := parseBool(enabled.text()); err == nil && !on {
			r.warn(r.At(enabled.node), "enabled: false is for Helm; ip-masq applies these settings all the same")
		}
	}
	config, ok, err := r.findOnce(members, func(f field) bool { return f.named("config") })
	if err == nil && !ok {
		err = invalid(r.At(agent.keyNode), agent.key+" has no config", "put the settings under "+agent.key+".config")
	}
	return config, ok, err
}

// readWrapped reads settings that are the value of a key: an object, or a
// string that holds a whole file.
func (r *reader) readWrapped(f field) (content, error) {
	switch {
	case f.null():
		return blankPolicy, nil
	case f.node.Kind != yaml.ScalarNode:
		return settings, r.readSettings(f.node)
	}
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
	held := blankPolicy
	for _, tree := range trees {
		if !(field{node: tree}).null() {
			held = settings
		}
		if err := r.readSettings(tree); err != nil {
			return blank, err
		}
	}
	return held, nil
}
