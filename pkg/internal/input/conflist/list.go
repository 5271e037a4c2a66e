// Package conflist reads a network's configuration as libcni does, finds the
// files of a node's runtimes, and edits our entry into and out of their text.
package conflist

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
	"ip-masq/pkg/policy"
)

// EntryType is the type of our entry, and so the name of our program.
const EntryType = "ip-masq"

// List is one network's configuration.
type List struct {
	// Path and Text are those of the whole file, even if the list is a delegate in it.
	Path, Text string
	// Lone is set for a single plugin's configuration, which lists itself.
	Lone bool
	// Delegate counts from 1 among the inline delegates of the file's meta-plugin.
	// It is 0 for the file's own list.
	Delegate int

	root            gjson.Result
	inline, dropIns []Plugin
}

// Parse reads a list without its drop-ins. path is only for messages.
func Parse(path, text string) (List, error) {
	if err := checkSyntax(path, text); err != nil {
		return List{}, err
	}
	return parseAt(path, text, gjson.Parse(text))
}

func parseAt(path, text string, root gjson.Result) (List, error) {
	l := List{Path: path, Text: text, root: root}
	plugins := member(root, "plugins")
	switch {
	case plugins.IsArray():
		for _, value := range plugins.ForEach {
			l.inline = append(l.inline, Plugin{path, text, value})
		}
	case plugins.Exists() || !root.IsObject():
		return List{}, l.notANetwork()
	case setting(root, "type").Str != "":
		l.inline, l.Lone = []Plugin{{path, text, root}}, true
	case l.Name() == "":
		return List{}, l.notANetwork()
	}
	if l.Name() == "" {
		return List{}, invalid(l.at(root), `the network has no "name"`, "give it one")
	}
	if utils.ValidateNetworkName(l.Name()) != nil {
		return List{}, invalid(l.at(member(root, "name")), fmt.Sprintf("invalid name %.80q", l.Name()),
			"use letters, digits and _.-, with a letter or a digit first")
	}
	for i, plugin := range l.inline {
		if plugin.Type() == "" {
			return List{}, invalid(plugin.Origin(), fmt.Sprintf(`plugins[%d] has no "type"`, i), "name its program")
		}
	}
	return l, nil
}

func (l List) notANetwork() error {
	return invalid(policy.Origin{File: l.Path}, "not a CNI network configuration", `name a file that has a "plugins" list or a "type"`)
}

// checkSyntax is as strict as the runtimes: a file that they cannot read is
// not the one in use, or not working.
func checkSyntax(path, text string) error {
	var syntax *json.SyntaxError
	if err := json.Unmarshal([]byte(text), new(json.RawMessage)); !errors.As(err, &syntax) {
		return err
	}
	at := policy.Origin{File: path, Line: lineAt(text, max(int(syntax.Offset)-1, 0))}
	first, _ := utf8.DecodeRuneInString(text)
	switch {
	case strings.TrimSpace(text) == "":
		return invalid(at, "not valid JSON: the file is empty", "write the network's configuration into it")
	case first == '\uFEFF' || first == utf8.RuneError || strings.Contains(text, "\x00") || strings.HasPrefix(text[syntax.Offset-1:], "\u00a0"):
		return invalid(policy.Origin{File: path}, "runtimes cannot read this file's encoding",
			"save it as UTF-8, with no byte-order mark and no no-break spaces")
	}
	return invalid(at, "not valid JSON: "+syntax.Error(), "runtimes take strict JSON: no comments, and no comma after the last item")
}

// Name is the network's.
func (l List) Name() string { return member(l.root, "name").Str }

// Plugins returns the chain in the order of an ADD: the list's own, then its drop-ins.
func (l List) Plugins() []Plugin { return slices.Concat(l.inline, l.dropIns) }

// Entry returns our entry, which may not exist. Of several, the last one wins.
func (l List) Entry() (found Plugin) {
	for _, plugin := range l.Plugins() {
		if plugin.isOurs() {
			found = plugin
		}
	}
	return found
}

func (l List) has(pluginType string) bool {
	return slices.ContainsFunc(l.Plugins(), func(p Plugin) bool { return p.Type() == pluginType })
}

// Main returns the plugin that gives a container its address, which may not exist.
func (l List) Main() Plugin {
	plugins := l.Plugins()
	if i := slices.IndexFunc(plugins, Plugin.mayGiveAddress); i >= 0 {
		return plugins[i]
	}
	return Plugin{}
}

// Delegates returns the networks that a meta-plugin such as Multus holds in
// its own configuration, the default one first. Those that cannot be read are left out.
func (l List) Delegates() (delegates []List) {
	number, main := 0, l.Main()
	if l.Delegate != 0 || main.Path != l.Path {
		return nil
	}
	for _, value := range main.setting("delegates").ForEach {
		number++
		if delegate, err := parseAt(l.Path, l.Text, value); err == nil {
			delegate.Delegate = number
			delegates = append(delegates, delegate)
		}
	}
	return delegates
}

// delegate returns the list itself for number 0.
func (l List) delegate(number int) (List, error) {
	lists := append(l.Delegates(), l)
	i := slices.IndexFunc(lists, func(list List) bool { return list.Delegate == number })
	if i < 0 {
		return List{}, invalid(l.at(l.root), fmt.Sprintf("delegates[%d] has gone", number-1), "try again")
	}
	return lists[i], nil
}

func (l List) at(value gjson.Result) policy.Origin {
	if !value.Exists() {
		value = l.root
	}
	return policy.Origin{File: l.Path, Line: lineAt(l.Text, value.Index)}
}

func lineAt(text string, offset int) int {
	return 1 + strings.Count(text[:offset], "\n")
}

func invalid(at policy.Origin, message, remedy string) error {
	return &config.Error{Origin: at, Message: message, Remedy: remedy}
}

// member returns the last value of a list's key, which is the one that Go decodes.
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
