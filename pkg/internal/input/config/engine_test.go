package config

import (
	"encoding/json"
	"fmt"
	"testing"

	. "github.com/onsi/gomega"
)

type labelSet = map[string]string

func TestLabelsCarryARequest(t *testing.T) {
	for _, c := range []struct {
		own, network labelSet
		want         string
	}{
		{labelSet{"ip-masq.non-masquerade-cidrs": " 10.1.0.0/16 10.2.0.9,\n10.3.0.0/16 ", "team": "x"}, nil, `{"nonMasqueradeCIDRs": ["10.1.0.0/16", "10.2.0.9/32", "10.3.0.0/16"]}`},
		{labelSet{"ip-masq.masquerade-cidrs": "10.1.0.0/16"}, labelSet{"ip-masq.masquerade-cidrs": "10.2.0.0/16"}, `{"masqueradeCIDRs": ["10.2.0.0/16", "10.1.0.0/16"]}`},
		{labelSet{"ip-masq.snat-to": "192.0.2.9"}, labelSet{"ip-masq.snat-to": "192.0.2.8", "ip-masq.interface": "wg0"}, `{"snatTo": ["192.0.2.9"], "interface": "wg0"}`},
		{labelSet{"ip-masq.interface": "wg1"}, labelSet{"ip-masq.interface": "wg0"}, `{"interface": "wg1"}`},
		{labelSet{"ip-masq.interface": "wg1"}, labelSet{"ip-masq.gateway": "fixed"}, `{"interface": "wg1"}`},
		{labelSet{"IP-MASQ.Gateway": "fixed"}, labelSet{"ip-masq.snat-to": "192.0.2.8", "ip-masq.interface": "wg0"}, `{"gateway": "fixed"}`},
		{labelSet{"ip-masq.snat-to": ""}, labelSet{"ip-masq.gateway": "fixed"}, `{"gateway": "fixed"}`},
	} {
		g := NewWithT(t)
		got, err := RequestOfLabels(c.own, c.network)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(json.Marshal(got)).To(MatchJSON(c.want))
	}
}

func TestBadLabels(t *testing.T) {
	for want, own := range map[string]labelSet{
		`unknown key "ip-masq.snat"`:                {"ip-masq.snat": "192.0.2.9"},
		`invalid ip-masq.interface "wg0;\x1b[2J"`:   {"ip-masq.interface": "wg0;\x1b[2J"},
		`invalid ip-masq.interface "wg*"`:           {"ip-masq.interface": "wg*"},
		"ask for one interface":                     {"ip-masq.interface": "wg0 wg1"},
		"ask for an interface or for a gateway":     {"ip-masq.interface": "wg0", "ip-masq.gateway": "fixed"},
		"10.0.0.0/8 is in both nonMasqueradeCIDRs ": {"ip-masq.non-masquerade-cidrs": "rfc1918"},
	} {
		_, err := RequestOfLabels(own, labelSet{"ip-masq.masquerade-cidrs": "10.0.0.0/8"})
		NewWithT(t).Expect(err).To(And(MatchError(ContainSubstring(want)), Satisfy(IsRefusedRequest)))
	}
}

func TestAnInterfaceRequestTakesBothFamilies(t *testing.T) {
	settings := mustLoad(t, "{}", "allowRequests: {interfaces: [wg0], snatTo: 192.0.2.9}")
	for _, c := range [][3]string{
		{"IP_MASQ_INTERFACE=wg0", "", "[false wg0]"},
		{"", `"ip-masq/interface": "wg0", "ip-masq/snat-to": "192.0.2.9"`, "[true wg0 false wg0]"},
	} {
		g := NewWithT(t)
		asking, err := container(t, c[0], c[1], `"interface": "another plugin's"`)
		g.Expect(err).NotTo(HaveOccurred())
		p, err := settings.Policy(asking)
		g.Expect(err).NotTo(HaveOccurred())
		var entries []string
		for _, entry := range p.SNAT {
			entries = append(entries, fmt.Sprintf("%t %s", entry.To.IsValid(), entry.Interface))
		}
		g.Expect(fmt.Sprint(entries)).To(Equal(c[2]))
	}
	_, err := settings.Policy(Container{Request: Request{Interface: "wg1"}})
	NewWithT(t).Expect(err).To(MatchError(ContainSubstring(`interface "wg1" is not in allowRequests.interfaces`)))
}

func TestAContainerCannotSetOurKeys(t *testing.T) {
	for key, given := range map[string]Given{
		"NETWORK_NAME": {Network: "billing"}, "CONTAINER_NAME": {Name: "billing"},
		"COMPOSE_PROJECT": {ComposeProject: "billing"}, "compose_service": {ComposeService: "billing"},
	} {
		g := NewWithT(t)
		settings, warnings, err := load("{}", "workloads: [{match: {"+key+": 'bill*'}}]")
		g.Expect(warnings, err).To(BeEmpty())
		g.Expect(settings.Workload(Container{Given: given})).NotTo(BeNil())

		forged, err := Call{Name: "shop"}.Container(key + "=billing;COMPOSE_SERVICE=billing")
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(forged.Given).To(Equal(Given{Network: "shop"}))
		g.Expect(settings.Workload(forged)).To(BeNil())
	}
}

func TestAnEnginesNetworkIsServedUnlessAFileOverrules(t *testing.T) {
	for file, served := range map[string]bool{"{}": true, "masquerade: auto": true, "masquerade: true": false} {
		g := NewWithT(t)
		settings := mustLoad(t, engineEntry, file)
		p, err := settings.Policy(Container{})
		g.Expect([]bool{p.Served, p.Masquerade, settings.Auto()}, err).To(Equal([]bool{served, !served, false}), file)
	}
	settings := mustLoad(t, string(mustParseCall(t, engineEntry).Entry))
	NewWithT(t).Expect(settings.AlwaysServed).To(BeFalse(), "a conflist is no engine")
}
