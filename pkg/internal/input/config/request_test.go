package config

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/policy"
)

func mustParseCall(t *testing.T, stdin string) Call {
	t.Helper()
	call, err := ParseCall([]byte(stdin))
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return call
}

func TestParseCall(t *testing.T) {
	g := NewWithT(t)
	call := mustParseCall(t, `{"cniVersion": "1.0.0", "name": "pods", "type": "ip-masq", "capabilities": {"portMappings": true},
		"DataDir": "/run/masq/", "logFile": "/l", "logLevel": "debug", "snat": [], "args": {"cni": {}}, "dns": {},
		"prevResult": {"ips": []}, "runtimeConfig": {"portMappings": [{"HostPort": 80}]}}`)
	g.Expect([]string{call.CNIVersion, call.Name, call.DataDir, call.LogFile}).To(Equal([]string{"1.0.0", "pods", "/run/masq", "/l"}))
	g.Expect(call.LogLevel).To(Equal(slog.LevelDebug))
	g.Expect(string(call.PrevResult)).To(Equal(`{"ips": []}`))
	g.Expect(string(call.Entry)).To(Equal(`{"DataDir":"/run/masq/","logFile":"/l","logLevel":"debug","snat":[]}`))
	g.Expect(call.HasPortMappings).To(BeTrue())
	g.Expect(call.HasValidAttachments).To(BeFalse())

	bare := mustParseCall(t, `{"prevResult": null, "runtimeConfig": {"portMappings": []}}`)
	g.Expect(bare.PrevResult).To(BeNil())
	g.Expect(bare.HasPortMappings).To(BeFalse())
	g.Expect(string(bare.Entry)).To(Equal("{}"))
}

func TestBadSettingsDoNotStopADel(t *testing.T) {
	g := NewWithT(t)
	call := mustParseCall(t, `{"dataDir": 7, "logLevel": "loud", "logFile": "x", "snat": true, "runtimeConfig": "x", "args": [1]}`)
	g.Expect([]string{call.DataDir, call.LogFile}).To(Equal([]string{"/var/lib/cni/ip-masq", ""}))
	_, err := ParseEntry(call.Entry)
	g.Expect(err).To(MatchError(ContainSubstring(`conflist: invalid dataDir "7"`)))
}

func TestValidAttachments(t *testing.T) {
	g := NewWithT(t)
	for list, want := range map[string][]ValidAttachment{
		`null`: nil, `[]`: {}, `[{"containerID": "a", "ifname": "eth0"}]`: {{ContainerID: "a", IfName: "eth0"}},
	} {
		call := mustParseCall(t, `{"cni.dev/valid-attachments": `+list+`}`)
		g.Expect(call.HasValidAttachments).To(BeTrue())
		g.Expect(call.ValidAttachments).To(Equal(want))
	}
	for _, stdin := range []string{``, `[]`, `{"a":`, `{"cni.dev/valid-attachments": "a"}`, `{"cni.dev/valid-attachments": [{"id": "a"}]}`} {
		_, err := ParseCall([]byte(stdin))
		g.Expect(err).To(HaveField("Kind", refusal.Undecodable), stdin)
	}
}

func container(t *testing.T, cniArgs, annotations, args string) (Container, error) {
	t.Helper()
	return mustParseCall(t, fmt.Sprintf(`{"runtimeConfig": {"io.kubernetes.cri.pod-annotations": {%s}}, "args": {"cni": {%s}}}`, annotations, args)).Container(cniArgs)
}

func TestEachChannelCarriesARequest(t *testing.T) {
	for _, c := range [][3]string{
		{0: "IP_MASQ_NON_MASQUERADE_CIDRS=10.1.0.0/16, 10.2.0.9;IP_MASQ_MASQUERADE_CIDRS=10.1.1.0/24;IP_MASQ_SNAT_TO=192.0.2.9,2001:db8::9"},
		{1: `"ip-masq/non-masquerade-cidrs": "10.1.0.0/16,\n10.2.0.9\n", "ip-masq/masquerade-cidrs": "10.1.1.0/24", "ip-masq/snat-to": "192.0.2.9, 2001:db8::9", "team": "x"`},
		{2: `"nonMasqueradeCIDRs": ["10.1.0.0/16", "10.2.0.9"], "MasqueradeCidrs": "10.1.1.0/24", "snatTo": ["192.0.2.9", "2001:db8::9"], "ips": [{}]`},
		{"IP_MASQ_NON_MASQUERADE_CIDRS=10.1.0.0/16;IP_MASQ_SNAT_TO=192.0.2.9", `"ip-masq/non-masquerade-cidrs": "10.2.0.9", "ip-masq/snat-to": "192.0.2.9"`, `"masqueradeCIDRs": "10.1.1.0/24", "snatTo": "2001:db8::9"`},
	} {
		g := NewWithT(t)
		got, err := container(t, "IgnoreUnknown=1;K8S_POD_NAME=a=b;stray;"+c[0], c[1], c[2])
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(json.Marshal(got)).To(MatchJSON(`{"args": {"K8S_POD_NAME": "a=b"}, "request": {
			"nonMasqueradeCIDRs": ["10.1.0.0/16", "10.2.0.9/32"], "masqueradeCIDRs": ["10.1.1.0/24"], "snatTo": ["192.0.2.9", "2001:db8::9"]}}`))
	}
}

func TestBadRequests(t *testing.T) {
	for want, c := range map[string][3]string{
		`invalid IP_MASQ_SNAT_TO "192.0.2.9\n-F"`:       {0: "IP_MASQ_SNAT_TO=192.0.2.9\n-F"},
		`unknown key "IP_MASQ_SNAT"`:                    {0: "IP_MASQ_SNAT=192.0.2.9"},
		"one address of each family":                    {0: "IP_MASQ_SNAT_TO=192.0.2.9,192.0.2.8"},
		"more than 1000 ranges":                         {0: "IP_MASQ_MASQUERADE_CIDRS=" + manyRanges(1001, "%s,")},
		`invalid ip-masq/masquerade-cidrs "\x1b[2J"`:    {1: `"ip-masq/masquerade-cidrs": "\u001b[2J"`},
		`unknown key "ip-masq/non-masquerade-cidr"`:     {1: `"ip-masq/non-masquerade-cidr": "10.0.0.0/8"`},
		`unknown key "nonMasqueradeCIDR"`:               {2: `"nonMasqueradeCIDR": "10.0.0.0/8"`},
		`invalid snatTo "7"`:                            {2: `"snatTo": 7`},
		"use a list":                                    {2: `"snatTo": {"a": "192.0.2.9"}`},
		"10.0.0.0/8 is in both nonMasqueradeCIDRs and ": {0: "IP_MASQ_MASQUERADE_CIDRS=10.0.0.0/8", 2: `"nonMasqueradeCIDRs": "rfc1918"`},
	} {
		_, err := container(t, c[0], c[1], c[2])
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)))
		checkRefusal(t, err)
	}
	_, err := container(t, "IP_MASQ_MASQUERADE_CIDRS="+manyRanges(1000, "%s,"), "", "")
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
}

func TestAllowRequestsBoundsARequest(t *testing.T) {
	settings := mustLoad(t, `{"allowRequests": {"nonMasqueradeCIDRs": ["10.0.0.0/16"], "snatTo": ["192.0.2.8/31"]}}`,
		"allowRequests: {nonMasqueradeCIDRs: [10.1.0.0/16]}")
	for cniArgs, allowed := range map[string]bool{
		"IP_MASQ_NON_MASQUERADE_CIDRS=10.0.3.0/24":          true,
		"IP_MASQ_NON_MASQUERADE_CIDRS=10.0.0.0/15":          true,
		"IP_MASQ_NON_MASQUERADE_CIDRS=10.0.0.0/14":          false,
		"IP_MASQ_NON_MASQUERADE_CIDRS=10.0.3.0/24,10.2.0.1": false,
		"IP_MASQ_NON_MASQUERADE_CIDRS=::/0":                 false,
		"IP_MASQ_MASQUERADE_CIDRS=10.0.3.0/24":              false,
		"IP_MASQ_SNAT_TO=192.0.2.9":                         true,
		"IP_MASQ_SNAT_TO=192.0.2.10":                        false,
	} {
		g := NewWithT(t)
		c, err := container(t, cniArgs, "", "")
		g.Expect(err).NotTo(HaveOccurred())
		if _, err = settings.Policy(c); allowed {
			g.Expect(err).NotTo(HaveOccurred(), cniArgs)
		} else {
			g.Expect(err).To(MatchError(ContainSubstring("is outside allowRequests")), cniArgs)
		}
	}
}

func TestTheFirstMatchingWorkloadApplies(t *testing.T) {
	settings := mustLoad(t, "{}", `workloads:
- {match: {k8s_pod_namespace: billing, K8S_POD_NAME: "web-?"}, masqueradeCIDRs: 10.0.0.1}
- {match: {K8S_POD_NAMESPACE: "bill*"}, masqueradeCIDRs: 10.0.0.2}
- {match: {NOMAD_JOB_ID: "backup*"}, masqueradeCIDRs: 10.0.0.3}
- {match: {tier: "*"}, masqueradeCIDRs: 10.0.0.4}`)
	for cniArgs, want := range map[string]string{
		"K8S_POD_NAMESPACE=billing;K8S_POD_NAME=web-1":  "10.0.0.1/32",
		"K8S_POD_NAMESPACE=billing;K8S_POD_NAME=web-10": "10.0.0.2/32",
		"NOMAD_JOB_ID=backup/periodic-17":               "10.0.0.3/32",
		"nomad_job_id=backup":                           "",
		"tier=":                                         "10.0.0.4/32",
		"":                                              "",
	} {
		c, _ := container(t, cniArgs, "", "")
		p, err := settings.Policy(c)
		NewWithT(t).Expect(shown(p.Workload.Masquerade), err).To(Equal(want), cniArgs)
	}
}

func TestSNATOrderAndSharing(t *testing.T) {
	g := NewWithT(t)
	settings := mustLoad(t, "{}", `{nonMasqueradeCIDRs: rfc1918, randomFully: true, snat: {to: 192.0.2.3}, allowRequests: {snatTo: 192.0.2.1},
		workloads: [{match: {}, randomFully: false, snat: {to: 192.0.2.2}}]}`)
	p, err := settings.Policy(Container{Request: Request{SNATTo: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}})
	g.Expect(err).NotTo(HaveOccurred())
	var order []string
	for _, entry := range p.SNAT {
		order = append(order, fmt.Sprint(entry.To, " ", entry.Layer))
	}
	g.Expect(order).To(Equal([]string{"192.0.2.1 request", "192.0.2.2 workload", "192.0.2.3 network"}))
	g.Expect(p.RandomFully).To(Equal(policy.RandomOff))
	g.Expect(&p.Network.Keep[0]).To(BeIdenticalTo(&settings.Base.Network.Keep[0]))
	g.Expect(settings.Base.SNAT).To(HaveLen(1))
}
