package config

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/policy"
)

const docs = "../../../../docs/"

func readDoc(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(docs + name)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return string(text)
}

// captures returns the first group of each match.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func bySchema(t *testing.T, text string) error {
	t.Helper()
	g := NewWithT(t)
	schema, err := jsonschema.NewCompiler().Compile(docs + "policy.schema.json")
	g.Expect(err).NotTo(HaveOccurred())
	var document any
	g.Expect(yaml.Unmarshal([]byte(text), &document)).To(Succeed())
	return schema.Validate(document)
}

func TestSchemaAndReferenceHaveTheCodesKeys(t *testing.T) {
	g := NewWithT(t)
	schema, reference := readDoc(t, "policy.schema.json"), readDoc(t, "configuration.md")
	for _, c := range []struct {
		path, heading string
		keys          []string
	}{
		{"properties", "## Keys", topKeys},
		{"$defs.snat.items.properties", "### snat", snatKeys},
		{"properties.workloads.items.properties", "### workloads", workloadKeys},
		{"$defs.selector.properties", "### Selectors", selectorKeys},
		{"$defs.allowRequests.properties", "## Requests", allowanceKeys},
		{"properties.gateways.items.properties", "### gateways", gatewayKeys},
	} {
		inSchema := captures(`"(\w+)"`, gjson.Get(schema, c.path+".@keys").Raw)
		g.Expect(inSchema).To(Equal(c.keys))
		_, section, _ := strings.Cut(reference, "\n"+c.heading+"\n")
		section, _, _ = strings.Cut(section, "\n#")
		g.Expect(captures("(?m)^\\| `(\\w+)` \\|", section)).To(Equal(c.keys))
	}
	for _, key := range slices.Concat(annotationKeys[:], argKeys[:], labelKeys[:]) {
		g.Expect(reference).To(ContainSubstring("`" + key + "`"))
	}
}

func TestSchemaAndReferenceHaveTheCodesValues(t *testing.T) {
	g := NewWithT(t)
	reference, defaults := readDoc(t, "configuration.md"), mustLoad(t, "{}")
	for key, property := range gjson.Get(readDoc(t, "policy.schema.json"), "properties").ForEach {
		with := func(value string) *Settings {
			settings := mustLoad(t, fmt.Sprintf("{%s: %s}", key.Raw, value))
			settings.Base.MasqueradeOrigin = policy.Origin{}
			settings.NamesDropInvalid = false
			return settings
		}
		if value := property.Get("default"); value.Exists() {
			g.Expect(with(value.Raw)).To(Equal(defaults), key.Str)
			g.Expect(reference).To(ContainSubstring("| `%s` | `%s` |", key.Str, value.Raw))
		}
		// The code's own list of words is in its remedy.
		if words := property.Get("enum"); words.Exists() {
			all := captures(`([\w-]+)`, words.Raw)
			_, _, err := load(fmt.Sprintf(`{%s: "?"}`, key.Raw))
			g.Expect(err).To(HaveField("Remedy", "use "+strings.Join(all[:len(all)-1], ", ")+" or "+all[len(all)-1]))
			for _, word := range words.Array() {
				with(word.Raw)
			}
		}
	}
}

func TestSchemaAndCodeRefuseAlike(t *testing.T) {
	for _, text := range []string{
		"nonMasqueradeCIDR: []", "masqueradeCIDRs: [ten]", "masquerade: 7", "toPorts: 70000", "toPorts: a-b", "snat: [{}]",
		"snat: [{to: 192.0.2.9, ports: [22]}]", "workloads: [{}]", "masqueradeInterfaces: [a b]", "resyncInterval: 60", "logFile: x",
		"workloads: [{podSelector: {app: web}}]", "workloads: [{podSelector: null}]", "workloads: [{match: {A: []}}]", "masqueradeCIDRs: [kubernetes]",
		"workloads: [{podSelector: {matchLabels: {a: 'b*'}}}]", "workloads: [{podSelector: {matchExpressions: [{key: a, operator: In}]}}]",
		"workloads: [{podSelector: {matchExpressions: [{key: a, operator: Exists, values: [b]}]}}]",
		"flowLog: x", "flowLogMiB: 0", "flowLogMiB: 1.5", "flowLogMiB: 256Mi", "flowLogMiB: 1048577",
	} {
		g := NewWithT(t)
		_, _, err := load("{}", text)
		g.Expect(err).To(HaveOccurred(), text)
		g.Expect(bySchema(t, text)).NotTo(Succeed(), text)
	}
}

// outcome tells what becomes of "DESTINATION:PORT INTERFACE [CNI_ARGS]" over TCP.
// A pod's app is its name, and its namespace's team that one's name.
func outcome(t *testing.T, settings *Settings, flow string) string {
	t.Helper()
	words := append(strings.Fields(flow), "")
	c, err := Call{}.Container(words[2])
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	c.Labels, c.Ranges = Labels{Pod: {"app": c.Args[argPodName]}, Namespace: {"team": c.Args[argPodNamespace]}, Node: {"zone": "a"}}, twoNodes()
	p, err := settings.Policy(c)
	if err != nil {
		return "refused"
	}
	var host string
	if name, port, _ := strings.Cut(words[0], ".example:"); port != "" {
		host, words[0] = name+".example", "203.0.113.9:"+port
	}
	to, own := netip.MustParseAddrPort(words[0]), netip.MustParsePrefix("10.244.1.5/24")
	if to.Addr().Is6() {
		own = netip.MustParsePrefix("fd00::5/64")
	}
	d := p.Decide(policy.Container{Addresses: []netip.Prefix{own}},
		policy.Flow{Source: own.Addr(), Destination: to.Addr(), Host: host, Protocol: policy.TCP, Port: to.Port(), OutInterface: words[1]})
	result := string(d.Verdict)
	if d.To.IsValid() {
		result += " " + d.To.String()
	}
	if d.Ports != nil {
		result += fmt.Sprint(" ", d.Ports)
	}
	if p.RandomFully == policy.RandomOff {
		result += " same port"
	}
	return result
}

func TestEveryRecipeDoesWhatItSays(t *testing.T) {
	const out = "203.0.113.9:443 eth0"
	recipes := map[string]map[string]string{
		"Keep the source inside the cluster":      {"10.240.0.1:80 eth0": "keep", "10.244.2.1:80 eth0": "keep", "10.128.0.1:80 eth0": "masquerade"},
		"An exception inside a range":             {"10.100.9.1:80 eth0": "keep", "10.100.10.1:80 eth0": "masquerade"},
		"Masquerade only a list":                  {out: "keep", "[2001:db8::1]:80 eth0": "keep", "198.51.100.1:80 eth0": "masquerade"},
		"Add exemptions to another masquerader":   {out: "yield", "10.240.0.1:80 eth0": "keep"},
		"Several files with different owners":     {"10.244.2.1:80 eth0": "keep", "172.20.1.1:80 eth0": "keep", "172.20.9.1:80 eth0": "masquerade"},
		"A fixed egress address":                  {out: "snat 192.0.2.9", "[2001:db8::1]:80 eth0": "snat 2001:db8::9"},
		"SSH alone from a second address":         {out: "masquerade", "203.0.113.9:22 eth0": "snat 192.0.2.22"},
		"Keep clear of the NodePort range":        {out: "masquerade [{1024 29999} {32768 65535}]"},
		"Keep source ports for one workload":      {out: "masquerade", out + " K8S_POD_NAMESPACE=voip": "masquerade same port"},
		"Masquerade on the uplink only":           {"203.0.113.9:80 ens3": "masquerade", "203.0.113.9:80 wg0": "keep"},
		"A fixed address for a private partner":   {"192.168.50.9:22 eth0": "snat 192.0.2.9", "192.168.50.10:22 eth0": "keep", out: "masquerade"},
		"A partner known by name":                 {"eu.api.partner.example:443 eth0": "snat 192.0.2.9", "www.partner.example:443 eth0": "masquerade"},
		"An address for one namespace or job":     {out + " K8S_POD_NAMESPACE=billing": "snat 192.0.2.40", "10.50.0.1:80 eth0 NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=backup-1": "keep"},
		"Follow a Kubernetes cluster as it grows": {"10.244.2.1:80 eth0": "keep", "[fd00:1::9]:80 eth0": "keep", "192.0.2.2:80 eth0": "keep", "192.0.2.3:80 eth0": "masquerade"},
		"An address for pods with a label": {
			out + " K8S_POD_UID=u;K8S_POD_NAMESPACE=billing;K8S_POD_NAME=sftp": "snat 192.0.2.40", out + " K8S_POD_UID=u;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=sftp": "masquerade",
			out + " K8S_POD_UID=u;K8S_POD_NAMESPACE=shop-eu;IP_MASQ_SNAT_TO=192.0.2.50": "snat 192.0.2.50", out + " K8S_POD_UID=u;K8S_POD_NAMESPACE=lab;IP_MASQ_SNAT_TO=192.0.2.50": "refused",
		},
		"Let pods ask":                {"10.7.0.1:80 eth0 IP_MASQ_NON_MASQUERADE_CIDRS=10.7.0.0/16": "keep", out + " IP_MASQ_SNAT_TO=192.0.2.9": "refused"},
		"Know who it was, days later": {out: "masquerade"},
		"Thousands of ranges":         {out: "keep", "192.168.0.1:80 eth0": "keep"},
	}
	g := NewWithT(t)
	for section := range strings.SplitSeq(readDoc(t, "recipes.md"), "\n## ") {
		title, _, _ := strings.Cut(section, "\n")
		files := captures("(?s)```yaml\n(.*?)```", section)
		if len(files) == 0 {
			continue
		}
		for _, file := range files {
			g.Expect(bySchema(t, file)).To(Succeed(), title)
		}
		settings, warnings, err := load("{}", files...)
		g.Expect(warnings, err).To(BeEmpty(), title)
		g.Expect(recipes).To(HaveKey(title))
		for flow, want := range recipes[title] {
			g.Expect(outcome(t, settings, flow)).To(Equal(want), title+": "+flow)
		}
		delete(recipes, title)
	}
	g.Expect(recipes).To(BeEmpty())
}
