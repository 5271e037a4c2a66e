package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/containernetworking/cni/pkg/utils"
	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/input/config"
)

const (
	pluginType = "ip-masq"
	jsonSpace  = " \t\r\n"
)

// conflist is a network's configuration as text. Edits splice the text, so
// that every byte that is not ours stays as its owner wrote it.
type conflist struct {
	text string
	root gjson.Result
	// plugins know their place in text. A lone plugin's file lists itself.
	plugins []gjson.Result
	lone    bool
}

func parseConflist(text string) (conflist, error) {
	if err := checkSyntax(text); err != nil {
		return conflist{}, err
	}
	c := conflist{text: text, root: gjson.Parse(text)}
	list := member(c.root, "plugins")
	switch {
	case list.IsArray():
		for _, plugin := range list.ForEach {
			c.plugins = append(c.plugins, plugin)
		}
	case c.root.IsObject() && !list.Exists() && typeOf(c.root) != "":
		c.plugins, c.lone = []gjson.Result{c.root}, true
	default:
		return conflist{}, errors.New(`not a CNI network configuration, which has a "plugins" list or a "type"`)
	}
	if c.name() == "" {
		return conflist{}, errors.New(`the network has no "name"; give it one`)
	}
	if utils.ValidateNetworkName(c.name()) != nil {
		return conflist{}, fmt.Errorf(`invalid name %q; use letters and digits, and "_", "." or "-" after the first`, c.name())
	}
	if i := slices.IndexFunc(c.plugins, func(p gjson.Result) bool { return typeOf(p) == "" }); i >= 0 {
		return conflist{}, fmt.Errorf(`line %d: plugins[%d] has no "type"; name its program`, lineAt(text, c.plugins[i].Index), i)
	}
	return c, nil
}

// checkSyntax is as strict as the runtimes: a file that they cannot read is
// not the one in use, or not working.
func checkSyntax(text string) error {
	var syntax *json.SyntaxError
	if err := json.Unmarshal([]byte(text), new(json.RawMessage)); !errors.As(err, &syntax) {
		return err
	}
	first, _ := utf8.DecodeRuneInString(text)
	switch {
	case strings.TrimSpace(text) == "":
		return errors.New("the file is empty")
	case first == '\uFEFF' || first == utf8.RuneError || strings.Contains(text, "\x00"):
		return errors.New("runtimes cannot read this encoding; save the file as UTF-8 without a byte-order mark")
	}
	return fmt.Errorf("line %d: %w; runtimes read only strict JSON, so correct it first", lineAt(text, int(syntax.Offset)-1), syntax)
}

func lineAt(text string, offset int) int {
	return 1 + strings.Count(text[:offset], "\n")
}

// member returns the last value of a key, which is the one that Go decodes.
func member(object gjson.Result, key string) (found gjson.Result) {
	for name, value := range object.ForEach {
		if name.Str == key {
			found = value
		}
	}
	return found
}

// setting is member for a plugin's keys, which match in any letter case.
func setting(object gjson.Result, path ...string) gjson.Result {
	for _, key := range path {
		var found gjson.Result
		for name, value := range object.ForEach {
			if strings.EqualFold(name.Str, key) {
				found = value
			}
		}
		object = found
	}
	return object
}

func typeOf(plugin gjson.Result) string { return setting(plugin, "type").Str }

func isOurs(plugin gjson.Result) bool { return typeOf(plugin) == pluginType }

func (c conflist) name() string { return member(c.root, "name").Str }

// entry returns our entry, which may not exist. Of several, the last one wins.
func (c conflist) entry() (found gjson.Result) {
	for _, plugin := range c.plugins {
		if isOurs(plugin) {
			found = plugin
		}
	}
	return found
}

// mainPlugin returns the plugin that gives a container its address, which may not exist.
func (c conflist) mainPlugin() gjson.Result {
	for _, plugin := range c.plugins {
		if !isOurs(plugin) && typeOf(plugin) != "loopback" {
			return plugin
		}
	}
	return gjson.Result{}
}

// checkChainable refuses a network whose containers would stop starting.
func (c conflist) checkChainable() error {
	if !c.mainPlugin().Exists() {
		return errors.New("no plugin here gives containers an address; name the conflist of your container network")
	}
	supported := []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
	// Older runtimes read only cniVersion, and newer ones the highest of cniVersions that they know.
	version := member(c.root, "cniVersion")
	versions := []gjson.Result{version}
	if !version.Exists() {
		versions = member(c.root, "cniVersions").Array()
	}
	if !slices.ContainsFunc(versions, func(v gjson.Result) bool { return slices.Contains(supported, v.Str) }) {
		return fmt.Errorf("cniVersion %q does not let plugins be chained with ip-masq; set it to one of %s",
			version.String(), strings.Join(supported, ", "))
	}
	return nil
}

// withEntry returns the list with our entry last, set apart as the plugin
// before it is. A lone plugin is first wrapped in a list.
func (c conflist) withEntry(dataDir string) (conflist, error) {
	if c.lone {
		list, err := parseConflist(c.asList())
		if err != nil {
			return conflist{}, err
		}
		return list.withEntry(dataDir)
	}
	if c.entry().Exists() {
		return c, nil
	}
	last := c.plugins[len(c.plugins)-1]
	before := c.text[:last.Index]
	spacing := before[len(strings.TrimRight(before, jsonSpace)):]
	return parseConflist(c.text[:end(last)] + "," + spacing + newEntry(dataDir) + c.text[end(last):])
}

// withoutEntry undoes withEntry on a list, byte for byte.
func (c conflist) withoutEntry() (conflist, error) {
	i := slices.IndexFunc(c.plugins, isOurs)
	var from, to int
	switch {
	case i < 0:
		return c, nil
	case len(c.plugins) == 1:
		return conflist{}, errors.New("ip-masq is the only plugin in this file; delete the file instead")
	case i == 0:
		from, to = c.plugins[0].Index, c.plugins[1].Index
	default:
		from, to = end(c.plugins[i-1]), end(c.plugins[i])
	}
	shorter, err := parseConflist(c.text[:from] + c.text[to:])
	if err != nil {
		return conflist{}, err
	}
	return shorter.withoutEntry()
}

func end(value gjson.Result) int { return value.Index + len(value.Raw) }

func newEntry(dataDir string) string {
	entry := `{"type": "ip-masq", "capabilities": {"portMappings": true, "io.kubernetes.cri.pod-annotations": true}`
	if dataDir != config.DefaultDataDir {
		entry += `, "dataDir": ` + string(gjson.AppendJSONString(nil, dataDir))
	}
	return entry + "}"
}

func (c conflist) asList() string {
	newline := "\n"
	if strings.Contains(c.text, "\r\n") {
		newline = "\r\n"
	}
	lines := []string{"{"}
	for _, key := range []string{"cniVersion", "cniVersions", "name"} {
		if value := member(c.root, key); value.Exists() {
			lines = append(lines, fmt.Sprintf("  %q: %s,", key, value.Raw))
		}
	}
	plugin := "    " + strings.ReplaceAll(strings.Trim(c.text, jsonSpace), "\n", "\n    ")
	return strings.Join(append(lines, `  "plugins": [`, plugin, "  ]", "}", ""), newline)
}

// call returns what a runtime that has these capability arguments would send
// to our entry.
func (c conflist) call(capabilityArgs map[string]json.RawMessage) (config.Call, error) {
	var input map[string]json.RawMessage
	if err := json.Unmarshal([]byte(c.entry().Raw), &input); err != nil {
		return config.Call{}, err
	}
	granted := map[string]json.RawMessage{}
	for name, wanted := range setting(c.entry(), "capabilities").ForEach {
		if value, given := capabilityArgs[name.Str]; given && wanted.Bool() {
			granted[name.Str] = value
		}
	}
	var err error
	if input["runtimeConfig"], err = json.Marshal(granted); err != nil {
		return config.Call{}, err
	}
	stdin, err := json.Marshal(input)
	if err != nil {
		return config.Call{}, err
	}
	return config.ParseCall(stdin)
}
