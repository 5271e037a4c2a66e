package conflist

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// Edits splice the text, so that every byte that is not ours stays as its owner wrote it.

const jsonSpace = " \t\r\n"

// With returns the list with each plugin whose type it lacks, last and set apart
// as the plugin before it is. A lone plugin is first wrapped in a list.
func (l List) With(plugins ...Plugin) (List, error) {
	if l.Lone {
		list, err := l.asList()
		if err != nil {
			return List{}, err
		}
		return list.With(plugins...)
	}
	plugins = slices.DeleteFunc(slices.Clone(plugins), func(p Plugin) bool { return l.has(p.Type()) })
	if len(plugins) == 0 {
		return l, nil
	}
	if len(l.inline) == 0 {
		return List{}, invalid(l.at(l.root), `the network has no "plugins" of its own`, "add ip-masq as a drop-in")
	}
	last := l.inline[len(l.inline)-1].value
	var text strings.Builder
	for _, plugin := range plugins {
		text.WriteString("," + l.spaceBefore(last) + plugin.value.Raw)
	}
	return l.splice(end(last), end(last), text.String())
}

func (l List) spaceBefore(value gjson.Result) string {
	before := l.Text[:value.Index]
	return before[len(strings.TrimRight(before, jsonSpace)):]
}

// WithoutEntry undoes With for our entry in a list, byte for byte. Drop-ins stay.
func (l List) WithoutEntry() (List, error) {
	i := slices.IndexFunc(l.inline, Plugin.isOurs)
	var from, to int
	switch {
	case i < 0:
		return l, nil
	case len(l.inline) == 1:
		return List{}, invalid(l.inline[0].Origin(), "ip-masq is the only plugin in this file", "delete the file instead")
	case i == 0:
		from, to = l.inline[0].value.Index, l.inline[1].value.Index
	default:
		from, to = end(l.inline[i-1].value), end(l.inline[i].value)
	}
	shorter, err := l.splice(from, to, "")
	if err != nil {
		return List{}, err
	}
	if only := shorter.inline[0].value; l.Delegate != 0 && shorter.root.Raw == asInlineList(only) {
		return shorter.splice(shorter.root.Index, end(shorter.root), only.Raw)
	}
	return shorter.WithoutEntry()
}

// splice replaces a part of the text, and reads the list again.
func (l List) splice(from, to int, text string) (List, error) {
	edited, err := Parse(l.Path, l.Text[:from]+text+l.Text[to:])
	if err != nil {
		return List{}, err
	}
	edited.dropIns = l.dropIns
	return edited.delegate(l.Delegate)
}

func end(value gjson.Result) int { return value.Index + len(value.Raw) }

func (l List) asList() (List, error) {
	if l.Delegate != 0 {
		return l.splice(l.root.Index, end(l.root), asInlineList(l.root))
	}
	newline := "\n"
	if strings.Contains(l.Text, "\r\n") {
		newline = "\r\n"
	}
	lines := []string{"{"}
	for _, header := range headers(l.root) {
		lines = append(lines, "  "+header)
	}
	plugin := "    " + strings.ReplaceAll(strings.Trim(l.Text, jsonSpace), "\n", "\n    ")
	return l.splice(0, len(l.Text), strings.Join(append(lines, `  "plugins": [`, plugin, "  ]", "}", ""), newline))
}

// asInlineList wraps a delegate. No copy of the original can be kept there, so
// the wrapping has one fixed form, by which WithoutEntry knows it.
func asInlineList(plugin gjson.Result) string {
	return "{" + strings.Join(headers(plugin), " ") + ` "plugins": [` + plugin.Raw + "]}"
}

// headers returns the members that a list takes over from a lone plugin, each with its comma.
func headers(plugin gjson.Result) (members []string) {
	for _, key := range []string{"cniVersion", "cniVersions", "name"} {
		if value := member(plugin, key); value.Exists() {
			members = append(members, fmt.Sprintf("%q: %s,", key, value.Raw))
		}
	}
	return members
}
