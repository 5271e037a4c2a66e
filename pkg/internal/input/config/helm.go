package config

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// readChartResource reads the Helm values in the spec of a custom resource,
// such as k3s's HelmChartConfig or Flux's HelmRelease. Another chart's are foreign.
func (r *reader) readChartResource(name string, spec field) (content, error) {
	if spec.node.Kind != yaml.MappingNode {
		return foreign, nil
	}
	members, err := r.members(spec, 0)
	if err != nil {
		return blank, err
	}
	isOurChart := strings.Contains(strings.ToLower(name), "ip-masq")
	read := func(values *yaml.Node) (content, error) { return r.readChartValues(values, isOurChart) }
	held := foreign
	for _, m := range members {
		inValues := foreign
		switch {
		case m.named("values"):
			inValues, err = read(m.node)
		case m.named("valuesContent") && (isOurChart || strings.Contains(strings.ToLower(m.node.Value), "masq")):
			inValues, err = r.readText(m, read)
		}
		if err != nil {
			return blank, err
		}
		held = max(held, inValues)
	}
	return held, nil
}

func (r *reader) readChartValues(values *yaml.Node, isOurChart bool) (content, error) {
	if values.Kind != yaml.MappingNode {
		return foreign, nil
	}
	members, err := r.members(field{key: wholeDocument, node: values}, 0)
	if err != nil {
		return blank, err
	}
	section, ok, err := r.findAgentSection(members, 0)
	if err == nil && ok {
		members, err = r.openAgentSection(section)
	}
	if err != nil || !ok && !isOurChart {
		return foreign, err
	}
	// Values often only turn the agent on, and leave its settings to a ConfigMap.
	config, ok, err := r.findOnce(members, isConfig)
	if err != nil || !ok {
		return foreign, err
	}
	return r.readWrapped(config)
}

func isConfig(f field) bool { return f.named("config") }

func hasSettings(members []field) bool {
	return slices.ContainsFunc(members, func(f field) bool { return slices.ContainsFunc(topKeys, f.named) })
}

// findHelmConfig looks for ipMasqAgent.config, and for the top-level config of
// a chart that holds the agent alone.
func (r *reader) findHelmConfig(members []field) (config field, ok bool, err error) {
	section, ok, err := r.findAgentSection(members, 0)
	switch {
	case err != nil, !ok && hasSettings(members):
		return field{}, false, err
	case !ok:
		return r.findOnce(members, isConfig)
	}
	members, err = r.openAgentSection(section)
	if err != nil {
		return field{}, false, err
	}
	config, ok, err = r.findOnce(members, isConfig)
	if err == nil && !ok {
		err = invalid(r.At(section.keyNode), section.key+" has no config", "put the settings under "+section.key+".config")
	}
	return config, ok, err
}

// findAgentSection looks under the name of a parent chart too.
func (r *reader) findAgentSection(members []field, depth int) (field, bool, error) {
	const deepestSubchart = 2
	section, ok, err := r.findOnce(members, func(f field) bool { return f.named("ipMasqAgent") || f.named("ip-masq-agent") })
	if err != nil || ok || depth == deepestSubchart || hasSettings(members) {
		return section, ok, err
	}
	for _, m := range members {
		if m.node.Kind != yaml.MappingNode {
			continue
		}
		inner, err := r.members(m, 0)
		if err != nil {
			return field{}, false, err
		}
		if section, ok, err := r.findAgentSection(inner, depth+1); ok || err != nil {
			return section, ok, err
		}
	}
	return field{}, false, nil
}

func (r *reader) openAgentSection(section field) ([]field, error) {
	members, err := r.members(section, 0)
	if enabled, ok := find(members, "enabled"); ok && slices.ContainsFunc(members, isConfig) {
		if on, err := parseBool(enabled.text()); err == nil && !on {
			r.warn(r.At(enabled.node), "enabled: false is for Helm; ip-masq applies these settings all the same")
		}
	}
	return members, err
}
