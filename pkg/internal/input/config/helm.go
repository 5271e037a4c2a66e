package config

import (
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/internal/input/config/document"
)

// Helm values come in many wrappings: a parent chart's, Flux's, Argo CD's, k3s's,
// a ConfigMap. One rule finds them in all. The settings are at ipMasqAgent.config,
// wherever that stands, in the text of a string too.

// valuesSearch is a look through one document.
type valuesSearch struct {
	*reader
	// ownChart is set in a resource that is named after ip-masq, whose values have a config of their own.
	ownChart bool
	// unconfigured is a section that only turns the agent on.
	unconfigured *field
}

func isConfig(f field) bool { return f.named("config") }

func isAgentSection(f field) bool {
	return (f.named("ipMasqAgent") || f.named(AgentConfigMap)) && f.node.Kind == yaml.MappingNode
}

func hasSettings(members []field) bool {
	return slices.ContainsFunc(members, func(f field) bool { return slices.ContainsFunc(topKeys, f.named) })
}

// mentionsAgentSection spares the parsing of strings that are other programs' files.
func mentionsAgentSection(text string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc([]string{"ipmasqagent:", `ipmasqagent":`, AgentConfigMap + ":\n", AgentConfigMap + ": ", AgentConfigMap + `":`},
		func(key string) bool { return strings.Contains(text, key) })
}

// inMembers reads the settings that are anywhere below some members. It is foreign if there are none.
func (s *valuesSearch) inMembers(members []field, depth int) (content, error) {
	section, found, err := s.findOnce(members, isAgentSection)
	switch {
	case err != nil:
		return blank, err
	case found:
		return s.inSection(section)
	}
	return s.inEach(members, depth)
}

func (s *valuesSearch) inEach(values []field, depth int) (content, error) {
	held := foreign
	for _, value := range values {
		inValue, err := s.inValue(value, depth+1)
		if err != nil {
			return blank, err
		}
		held = max(held, inValue)
	}
	return held, nil
}

func (s *valuesSearch) inValue(f field, depth int) (content, error) {
	isOwnValues := s.ownChart && hasPrefixFold(f.key, "values")
	switch {
	case depth > document.MaxDepth:
		return blank, s.refuse(document.TooDeep(f.node.Line))
	case f.node.Kind == yaml.ScalarNode && (mentionsAgentSection(f.node.Value) || isOwnValues && strings.Contains(f.node.Value, ":")):
		held, err := s.readText(f, func(tree *yaml.Node) (content, error) {
			if tree.Kind == yaml.ScalarNode {
				return foreign, nil
			}
			return s.inValue(field{key: f.key, node: tree}, depth+1)
		})
		return max(held, foreign), err
	case f.node.Kind == yaml.SequenceNode:
		items := make([]field, len(f.node.Content))
		for i, node := range f.node.Content {
			var err error
			if items[i].node, err = s.visit(node); err != nil {
				return blank, err
			}
		}
		return s.inEach(items, depth)
	case f.node.Kind != yaml.MappingNode:
		return foreign, nil
	}
	members, err := s.members(f, 0)
	if err != nil {
		return blank, err
	}
	held, err := s.inMembers(members, depth)
	if err != nil || held != foreign || !isOwnValues {
		return held, err
	}
	return s.inConfig(members)
}

func (s *valuesSearch) inSection(section field) (content, error) {
	members, err := s.members(section, 0)
	if err != nil {
		return blank, err
	}
	if !slices.ContainsFunc(members, isConfig) {
		s.unconfigured = &section
		return foreign, nil
	}
	if enabled, ok := find(members, "enabled"); ok {
		if on, err := parseBool(enabled.text()); err == nil && !on {
			s.warn(s.At(enabled.node), "enabled: false is for Helm; ip-masq applies these settings all the same")
		}
	}
	return s.inConfig(members)
}

func (s *valuesSearch) inConfig(members []field) (content, error) {
	config, found, err := s.findOnce(members, isConfig)
	if err != nil || !found {
		return foreign, err
	}
	return s.readWrapped(config, s.readBare)
}

// readValues reads a document that is no manifest as Helm values. It is foreign if it is none.
func (r *reader) readValues(members []field, depth int) (content, error) {
	if hasSettings(members) && !slices.ContainsFunc(members, isAgentSection) {
		return foreign, nil
	}
	search := valuesSearch{reader: r}
	held, err := search.inMembers(members, depth)
	switch section := search.unconfigured; {
	case err != nil || held != foreign:
		return held, err
	case section != nil:
		return blank, invalid(r.At(section.keyNode), section.key+" has no config", "put the settings under "+section.key+".config")
	}
	// The values of a chart that holds the agent alone.
	return search.inConfig(members)
}

// warnIfHelmRewrites is for text that we take as it is written, and that Helm and
// kustomize pass on in another spelling, as 1.1 for 1.10 and true for yes.
func (r *reader) warnIfHelmRewrites(f field) {
	text := f.node.Value
	if f.node.Style != 0 || r.inConflist {
		return
	}
	spelling := text
	if on, err := parseBool(text); err == nil && text != "0" && text != "1" {
		spelling = strconv.FormatBool(on)
	} else if whole, err := strconv.ParseInt(text, 0, 64); err == nil {
		spelling = strconv.FormatInt(whole, 10)
	} else if number, err := strconv.ParseFloat(text, 64); err == nil && strings.ContainsAny(text, "0123456789") {
		spelling = strconv.FormatFloat(number, 'g', -1, 64)
	}
	if spelling != text {
		r.warn(r.At(f.node), f.key+" "+quote(text)+" has no quotes, so Helm would pass it on as "+spelling+"; put it in quotes")
	}
}
