package config

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/internal/input/selector"
)

// runtimeKeys are those that runtimes put in CNI_ARGS, and those that we set.
var runtimeKeys = []string{
	argPodNamespace, argPodName, argPodUID, "K8S_POD_INFRA_CONTAINER_ID",
	argNomadNamespace, "NOMAD_JOB_ID", "NOMAD_GROUP_NAME", "NOMAD_ALLOC_ID", "NOMAD_REGION",
	keyNetworkName, keyContainerName, keyComposeProject, keyComposeService,
}

func (r *reader) readMatch(match field) ([]Condition, error) {
	members, err := r.members(match, 0)
	if err != nil {
		return nil, err
	}
	var conditions []Condition
	seen := map[string]*yaml.Node{}
	for _, m := range members {
		// Only the policy's spelling is forgiven. In CNI_ARGS case must count,
		// or a job could pass off its own nomad_job_id as Nomad's.
		if hasPrefixFold(m.key, "K8S_") || hasPrefixFold(m.key, "NOMAD_") || new(Given).field(strings.ToUpper(m.key)) != nil {
			m.key = strings.ToUpper(m.key)
		}
		condition := Condition{Key: m.key}
		m.key = match.key + "." + quote(m.key)
		if first := seen[condition.Key]; first != nil {
			return nil, r.repeatedKey(condition.Key, first, m.keyNode)
		}
		if condition.Globs, err = r.readGlobs(m); err != nil {
			return nil, err
		}
		if doubt := r.doubtAboutKey(condition.Key); doubt != "" {
			r.warn(r.At(m.keyNode), fmt.Sprintf("the key %s in %s %s", quote(condition.Key), match.key, doubt))
		}
		seen[condition.Key] = m.keyNode
		conditions = append(conditions, condition)
	}
	return conditions, nil
}

func (r *reader) readGlobs(f field) (globs []string, err error) {
	const want = `a name, a glob such as "billing-*", or a list of them`
	err = r.eachItem(f, func(item field) error {
		glob := item.text()
		if item.node.Kind != yaml.ScalarNode {
			return r.wrongShape(item, want)
		}
		if strings.Contains(glob, "${") || strings.Contains(glob, "{{") {
			return badValue(r.At(item.node), item.key, glob, "nothing is expanded here: fill in the template")
		}
		r.warnIfHelmRewrites(item)
		for _, glob := range splitGlobs(glob) {
			if _, err := matchGlob(glob, ""); err != nil {
				return badValue(r.At(item.node), item.key, glob, `use a glob with *, ? and [a-z]; write \[ for a bracket`)
			}
			globs = append(globs, glob)
		}
		return nil
	})
	if err == nil && len(globs) == 0 {
		err = invalid(r.At(f.node), f.key+" is empty", "use "+want)
	}
	return globs, err
}

// splitGlobs splits a list at its commas, but not at those in brackets or after a backslash.
func splitGlobs(list string) (globs []string) {
	start, inBrackets := 0, false
	for i := 0; i < len(list); i++ {
		switch list[i] {
		case '\\':
			i++
		case '[', ']':
			inBrackets = list[i] == '['
		case ',':
			if !inBrackets {
				globs, start = append(globs, strings.TrimSpace(list[start:i])), i+1
			}
		}
	}
	if globs == nil {
		return []string{list}
	}
	return slices.DeleteFunc(append(globs, strings.TrimSpace(list[start:])), func(glob string) bool { return glob == "" })
}

// doubtAboutKey says why a key of match will probably never be in CNI_ARGS, or returns "".
func (r *reader) doubtAboutKey(key string) string {
	if slices.Contains(runtimeKeys, key) {
		return ""
	}
	r.cost += slowCost
	if r.cost > maxCost {
		return "" // the next value is refused
	}
	meant, near := nearMiss(key, runtimeKeys)
	// A part of one, as in "namespace", or another word under a runtime's prefix.
	upper := strings.ToUpper(key)
	if i := slices.IndexFunc(runtimeKeys, func(known string) bool { return strings.HasSuffix(known, "_"+upper) }); !near && i >= 0 && len(key) > len("name") {
		meant, near = runtimeKeys[i], true
	}
	switch {
	case near:
		return "is not one that a runtime sends; did you mean " + meant + "?"
	case strings.HasPrefix(key, "K8S_") || strings.HasPrefix(key, "NOMAD_"):
		return "is not one that a runtime sends; those are " + strings.Join(runtimeKeys, ", ")
	case key != upper && selector.CheckKey(key) == nil:
		return "looks like a label, but match reads only CNI_ARGS; for a label use podSelector or namespaceSelector"
	}
	return ""
}
