package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/utils"
	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/internal/input/config/document"
	"ip-masq/pkg/policy"
)

const pluginType = "ip-masq"

// Conflist is a network's file, read by the operator's tool. Unlike an entry
// that came through a runtime, its settings know their lines.
type Conflist struct {
	Name string
	// Settings and Warnings cover the entry and the policy files that it names.
	Settings *Settings
	Warnings []Warning
	// Subnets and Routes are those of the ipam sections, where they are given.
	Subnets, Routes []netip.Prefix
}

// IsConflist tells a runtime's file from a policy file.
func IsConflist(file File) bool {
	text, _ := document.Decode(file.Data) // ParseFiles reports what is not text
	root := gjson.ParseBytes(text)
	return filepath.Ext(file.Name) == ".conflist" ||
		root.IsObject() && (member(root, "cniVersion").Exists() || member(root, "plugins").Exists() || member(root, "type").Str == pluginType)
}

// LoadConflist checks a conflist as a runtime and an ADD would, with the policy
// files that it names. A file that holds our entry alone is taken too.
func LoadConflist(file File) (*Conflist, error) {
	r := reader{Position: document.Position{File: file.Name}, inConflist: true}
	if err := r.checkJSON(file.Data); err != nil {
		return nil, err
	}
	documents, err := r.parse(file.Data)
	if err != nil {
		return nil, err
	}
	node, err := r.findEntry(documents[0])
	if err != nil {
		return nil, err
	}
	r.source.Bytes = len(file.Data)
	entry, err := r.readEntry(node)
	if err != nil {
		return nil, err
	}
	files, err := ReadFiles(entry.ConfigPaths.Or([]string{DefaultConfigPath}))
	if err != nil {
		return nil, err
	}
	fromFiles, err := ParseFiles(files)
	if err != nil {
		return nil, err
	}
	if err := CheckTogether(entry, fromFiles); err != nil {
		return nil, err
	}
	root := gjson.ParseBytes(file.Data)
	c := &Conflist{
		Name:    root.Get("name").Str,
		Subnets: prefixesIn(root, "plugins.#.ipam.subnet", "plugins.#.ipam.ranges.#.#.subnet"),
		Routes:  prefixesIn(root, "plugins.#.ipam.routes.#.dst"),
	}
	c.Settings, c.Warnings = Merge(entry, fromFiles, false)
	return c, nil
}

// checkJSON forgives nothing, since a runtime would not.
func (r *reader) checkJSON(data []byte) error {
	var syntax *json.SyntaxError
	if !errors.As(json.Unmarshal(data, new(json.RawMessage)), &syntax) {
		return nil
	}
	if text, _ := document.Decode(data); json.Valid(text) {
		return invalid(r.Line(0), "runtimes cannot read this file's encoding", "save it as UTF-8, with no byte-order mark and no no-break spaces")
	}
	line := 1 + bytes.Count(data[:max(syntax.Offset-1, 0)], []byte("\n"))
	return invalid(r.Line(line), "not valid JSON: "+syntax.Error(), "runtimes take strict JSON: no comments, and no comma after the last item")
}

// exact returns an object's member as libcni would find it, or an empty node.
func exact(object *yaml.Node, key string) *yaml.Node {
	if object.Kind == yaml.MappingNode {
		for pair := range slices.Chunk(object.Content, 2) {
			if pair[0].Value == key {
				return pair[1]
			}
		}
	}
	return &yaml.Node{Line: object.Line}
}

func (r *reader) findEntry(root *yaml.Node) (*yaml.Node, error) {
	isOurs := func(plugin *yaml.Node) bool { return exact(plugin, "type").Value == pluginType }
	if isOurs(root) {
		return root, nil
	}
	if name := exact(root, "name"); utils.ValidateNetworkName(name.Value) != nil {
		return nil, badValue(r.At(name), "name", name.Value, "use letters, digits and _.-, with a letter or a digit first")
	}
	if version := exact(root, "cniVersion"); !slices.Contains([]string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}, version.Value) {
		return nil, badValue(r.At(version), "cniVersion", version.Value, "use 0.3.0, 0.3.1, 0.4.0, 1.0.0 or 1.1.0")
	}
	plugins := exact(root, "plugins").Content
	i := slices.IndexFunc(plugins, isOurs)
	switch {
	case i < 0:
		return nil, invalid(r.Line(0), `no plugin has "type": "ip-masq"`, "add one with: ip-masq install --conflist "+Place(policy.Origin{File: r.File}))
	case i == 0:
		return nil, invalid(r.At(plugins[0]), "ip-masq is the first plugin", "put it after the one that gives the container its address, such as bridge or ptp")
	case slices.ContainsFunc(plugins[i+1:], isOurs):
		return nil, invalid(r.At(plugins[i]), "ip-masq is in the list twice", "join the two entries: the second would replace the first")
	}
	return plugins[i], nil
}

func prefixesIn(root gjson.Result, paths ...string) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, path := range paths {
		for _, value := range root.Get(path + `|@flatten:{"deep":true}`).Array() {
			if prefix, err := netip.ParsePrefix(value.Str); err == nil {
				prefixes = append(prefixes, prefix.Masked())
			}
		}
	}
	return prefixes
}
