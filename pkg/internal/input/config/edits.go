package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/policy"
)

// KeyCount says how often a file has a key, such as workloads.snat.to, and on which line last.
type KeyCount struct {
	Key         string
	Known       bool
	Count, Line int
}

func (r *reader) countKey(object field, key string, node *yaml.Node, known bool) {
	if r.inConflist {
		return
	}
	if object.key != wholeDocument {
		key = withoutIndexes(object.key) + "." + key
	}
	if r.keys == nil {
		r.keys = map[string]KeyCount{}
	}
	r.keys[key] = KeyCount{Key: key, Known: known, Count: r.keys[key].Count + 1, Line: r.At(node).Line}
}

// withoutIndexes turns workloads[2].snat[0] into workloads.snat.
func withoutIndexes(path string) string {
	before, rest, found := strings.Cut(path, "[")
	if !found {
		return path
	}
	_, after, _ := strings.Cut(rest, "]")
	return before + withoutIndexes(after)
}

func (r *reader) takeKeys() []KeyCount {
	keys := slices.SortedFunc(maps.Values(r.keys), func(a, b KeyCount) int { return cmp.Compare(a.Key, b.Key) })
	r.keys = nil
	return keys
}

func (f FileSummary) count(key string) int {
	i, found := slices.BinarySearchFunc(f.Keys, key, func(k KeyCount, key string) int { return cmp.Compare(k.Key, key) })
	if !found {
		return 0
	}
	return f.Keys[i].Count
}

// MayBeBadEdit reports whether CheckEdit could refuse the file.
func (f FileSummary) MayBeBadEdit() bool {
	return f.Empty || slices.ContainsFunc(f.Keys, func(k KeyCount) bool { return !k.Known })
}

// CheckEdit refuses files that are valid by themselves, but whose difference
// from the last good ones looks like an accident.
func CheckEdit(good, now []FileSummary) error {
	for _, file := range now {
		i := slices.IndexFunc(good, func(before FileSummary) bool { return before.Name == file.Name })
		if i < 0 {
			continue
		}
		// Most likely it is being written, or its disk is full.
		if file.Empty && !good[i].Empty {
			return invalid(policy.Origin{File: file.Name}, "the file is suddenly empty", "restore it; to drop its settings, delete it or write {} in it")
		}
		if err := checkSpelling(good[i], file); err != nil {
			return err
		}
	}
	return nil
}

func checkSpelling(before, now FileSummary) error {
	lost := slices.IndexFunc(before.Keys, func(k KeyCount) bool { return k.Known && now.count(k.Key) < k.Count })
	gained := slices.IndexFunc(now.Keys, func(k KeyCount) bool { return !k.Known && before.count(k.Key) < k.Count })
	if lost < 0 || gained < 0 {
		return nil
	}
	unknown := now.Keys[gained]
	return invalid(policy.Origin{File: now.Name, Line: unknown.Line},
		fmt.Sprintf("the unknown key %s was added and %s was removed, which looks like a typing mistake", quote(unknown.Key), before.Keys[lost].Key),
		"correct the key; to drop the setting, remove the unknown key too")
}
