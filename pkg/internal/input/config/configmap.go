package config

import (
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/policy"
)

// The names that give a ConfigMap a meaning of its own.
const (
	OurConfigMap   = "ip-masq"
	AgentConfigMap = "ip-masq-agent"
)

// PolicyKeys returns the keys of a ConfigMap that hold policy, and whether
// that is so only because there is no other key.
func PolicyKeys(configMap string, keys []string) (chosen []string, byDefault bool) {
	keys = slices.DeleteFunc(slices.Clone(keys), IsSkipped)
	if strings.EqualFold(configMap, OurConfigMap) {
		return keys, false
	}
	chosen = slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
		return !strings.EqualFold(key, "config") && !hasPrefixFold(key, "ip-masq")
	})
	if len(chosen) == 0 && len(keys) == 1 {
		return keys, true
	}
	return chosen, false
}

// LeftOut is the warning for a key that PolicyKeys does not choose.
func LeftOut(key string) string {
	if IsSkipped(key) {
		return "the ConfigMap's key " + quote(key) + " is left out, as a backup or a hidden file"
	}
	return "the ConfigMap's key " + quote(key) + " is left out; " + policyKeysAre
}

const policyKeysAre = `policy goes under "config" or a key that starts with "ip-masq", or in a ConfigMap named ip-masq`

// AssumedByAgent returns what ip-masq-agent exempts when its file has no
// nonMasqueradeCIDRs, but for the ranges that s expressly masquerades.
func (s *Source) AssumedByAgent() []netip.Prefix {
	private, _, _ := parseRange("rfc1918")
	return slices.DeleteFunc(private, func(p netip.Prefix) bool {
		return slices.ContainsFunc(s.Lists.Masquerade, func(r policy.Range) bool { return r.Prefix == p })
	})
}

// configMap is a manifest's name and the members of its data, in name order,
// as their mounted files would be read.
type configMap struct {
	name  string
	at    policy.Origin
	files []field
	depth int
}

// withoutHash takes off the ten characters that kustomize adds to a generated ConfigMap's name.
func withoutHash(name string) string {
	const length, alphabet = 10, "2456789bcdfghkmt"
	i := strings.LastIndexByte(name, '-')
	if suffix := strings.ToLower(name[i+1:]); i > 0 && len(suffix) == length && strings.Trim(suffix, alphabet) == "" {
		return name[:i]
	}
	return name
}

func (m configMap) policyKeys() (chosen []string, byDefault bool) {
	keys := make([]string, len(m.files))
	for i, file := range m.files {
		keys[i] = file.key
	}
	chosen, byDefault = PolicyKeys(m.name, keys)
	if len(chosen) > 0 && !byDefault {
		return chosen, false
	}
	// Helm values are policy under any key.
	values := slices.DeleteFunc(keys, func(key string) bool {
		file, _ := find(m.files, key)
		return IsSkipped(key) || !mentionsAgentSection(file.node.Value)
	})
	if len(values) > 0 {
		return values, false
	}
	return chosen, byDefault
}

func (r *reader) openConfigMap(name string, data field, depth int) (content, error) {
	files, err := r.members(data, 0)
	if err != nil {
		return blank, err
	}
	slices.SortStableFunc(files, func(a, b field) int { return strings.Compare(a.key, b.key) })
	m := configMap{name, r.At(data.keyNode), files, depth}
	if _, byDefault := m.policyKeys(); byDefault && !hasPrefixFold(name, "ip-masq") {
		r.doubtful = append(r.doubtful, m)
		return foreign, nil
	}
	return r.readConfigMap(m)
}

// readDoubtful ends a file. A ConfigMap whose only key has another name is
// policy unless the file has a plainer one: a bundle holds other programs' too.
func (r *reader) readDoubtful(held content) (content, error) {
	doubtful, hasPolicy := r.doubtful, held > foreign
	r.doubtful = nil
	for _, m := range doubtful {
		if hasPolicy {
			r.leaveOut(m.files...)
			continue
		}
		inMap, err := r.readConfigMap(m)
		if err != nil {
			return blank, err
		}
		held = max(held, inMap)
	}
	return held, nil
}

func (r *reader) leaveOut(files ...field) {
	for _, file := range files {
		r.warn(r.At(file.keyNode), LeftOut(file.key))
	}
}

func (r *reader) readConfigMap(m configMap) (content, error) {
	chosen, _ := m.policyKeys()
	listsBefore, held := r.keys[keyKeep].Count, foreign
	for i, file := range m.files {
		if _, isPolicy := slices.BinarySearch(chosen, file.key); !isPolicy {
			r.leaveOut(file)
			continue
		}
		if i > 0 && file.key == m.files[i-1].key {
			return blank, r.repeatedKey(file.key, m.files[i-1].keyNode, file.keyNode)
		}
		// Each key is read as it would be from the mounted ConfigMap.
		inFile, err := r.readWrapped(file, func(tree *yaml.Node) (content, error) { return r.readDocument(tree, m.depth+1) })
		if err != nil {
			return blank, err
		}
		held = max(held, inFile)
	}
	if strings.EqualFold(m.name, AgentConfigMap) && held != foreign && r.keys[keyKeep].Count == listsBefore {
		r.source.NamesExemptions = true
		for _, prefix := range r.source.AssumedByAgent() {
			r.source.Lists.Keep = append(r.source.Lists.Keep, policy.Range{Prefix: prefix, Origin: m.at})
		}
	}
	return held, nil
}
