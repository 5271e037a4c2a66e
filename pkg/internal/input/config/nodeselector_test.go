package config

import (
	"testing"

	. "github.com/onsi/gomega"
)

func settingsOrError(text string) (*Settings, error) {
	source, err := ParseFiles([]File{{Name: "a", Data: []byte(text)}})
	if err == nil {
		err = CheckTogether(&Source{}, source)
	}
	if err != nil {
		return nil, err
	}
	s, _ := Merge(&Source{}, source, false)
	return s, nil
}

func TestAGatewayByLabel(t *testing.T) {
	g := NewWithT(t)
	for keys, want := range map[string]string{
		`nodeSelector: {matchLabels: {example.org/egress: ""}}`:               "from: [kubernetes-nodes], nodeSelector: example.org/egress=}",
		"nodeSelector: {}, from: 10.1.0.0/16, floating: 10.1.0.9":             "from: [10.1.0.0/16], nodeSelector: {}, floating: [10.1.0.9]}",
		"from: [kubernetes-nodes, 10.1.0.0/16], nodes: [{address: 10.1.0.2}]": "from: [10.1.0.0/16, kubernetes-nodes], nodes: [{address: 10.1.0.2}]}",
	} {
		g.Expect(listed(g, "{}", "gateways: [{name: a, "+keys+"}]")).To(ContainElement("gateways {name: a, " + want + " (a:1)"))
	}
	for keys, want := range map[string]string{
		"nodeSelector: {}, nodes: [{address: 10.1.0.2}]": "has both nodes and nodeSelector",
		"nodeSelector: {}, nodes: []":                    "has both nodes and nodeSelector",
		"nodeSelector: {}, from: []":                     "from is empty",
		"nodeSelector: null":                             "{} selects every Node",
		"nodeSelector: {egress: partner}":                `unknown key "egress"`,
		"nodeSelector: {}, from: kubernetes-pods":        "use kubernetes-nodes",
	} {
		g.Expect(settingsOrError("gateways: [{name: a, "+keys+"}]")).Error().To(MatchError(ContainSubstring(want)), keys)
	}
}

func TestSelectorsShareTheMarksThatAreLeft(t *testing.T) {
	g := NewWithT(t)
	const selected, listed = "{name: a, nodeSelector: {}}", "{name: b, from: 10.0.0.0/8, nodes: [{address: 10.1.0.2}, {address: 10.1.0.3}]}"
	for text, room := range map[string]int{
		"gateways: [" + selected + "]":                                                    62,
		"gateways: [" + selected + ", " + listed + "]\nsnat: [{interface: eth1}]":         58,
		"gateways: [" + selected + ", {name: b, nodeSelector: {}}]":                       30,
		"gateways: [" + selected + ", {name: b, nodeSelector: {}, floating: 10.1.0.100}]": 59,
	} {
		g.Expect(settingsOrError(text)).To(HaveField("Egress.Room", room), text)
	}
	g.Expect(settingsOrError("gatewayMark: 3\ngateways: [" + selected + "]")).Error().To(MatchError(ContainSubstring("need 2 marks")))
}
