package config

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

// load reads an entry and files named a, b, ... as an ADD would.
func load(entry string, texts ...string) (*Settings, []Warning, error) {
	var files []File
	for i, text := range texts {
		files = append(files, File{Name: string(rune('a' + i)), Data: []byte(text)})
	}
	fromEntry, err := ParseEntry([]byte(entry))
	if err != nil {
		return nil, nil, err
	}
	fromFiles, err := ParseFiles(files)
	if err != nil {
		return nil, nil, err
	}
	settings, warnings := Merge(fromEntry, fromFiles, false)
	return settings, warnings, CheckTogether(fromEntry, fromFiles)
}

func mustLoad(t *testing.T, entry string, texts ...string) *Settings {
	t.Helper()
	settings, _, err := load(entry, texts...)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return settings
}

func shown(ranges []policy.Range) string {
	var words []string
	for _, r := range ranges {
		words = append(words, r.Prefix.String())
	}
	return strings.Join(words, " ")
}

func prefixes(texts ...string) (out []netip.Prefix) {
	for _, text := range texts {
		out = append(out, netip.MustParsePrefix(text))
	}
	return out
}

const everyKey = `nonMasqueradeCIDRs: [10.0.0.0/8]
masqueradeCIDRs: [10.100.10.0/24]
masquerade: false
masqLinkLocal: true
masqLinkLocalIPv6: true
enableIPv6: false
randomFully: false
toPorts: 32768-65535,1024-29999
snat:
- {to: 192.0.2.9, destinations: [203.0.113.0/24], protocol: TCP, ports: [22, 8000-8100]}
masqueradeInterfaces: [eth0, ens*, wg+]
dropInvalid: true
workloads:
- match: {K8S_POD_NAMESPACE: bill*}
  nonMasqueradeCIDRs: 172.20.0.0/16
  snat: {to: "2001:db8::9"}
  randomFully: true
allowRequests: {nonMasqueradeCIDRs: [172.16.0.0/12], masqueradeCIDRs: [10.0.0.0/9], snatTo: [192.0.2.8/30]}
backend: iptables-legacy
comments: off
yieldMark: 0x80
sweep: false
resyncInterval: 5m
cidrLimit: 128
logFile: /var/log/masq.log
logLevel: debug
`

func TestEveryKey(t *testing.T) {
	g := NewWithT(t)
	got, warnings, err := load(`{"configPaths": "/etc/x/", "dataDir": "/x"}`, everyKey)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(warnings).To(BeEmpty())
	at := func(line int) policy.Origin { return policy.Origin{File: "a", Line: line} }
	one := func(text string, line int) []policy.Range {
		return []policy.Range{{Prefix: netip.MustParsePrefix(text), Origin: at(line)}}
	}
	g.Expect(got.Files[0].Keys).To(ContainElement(KeyCount{Key: "workloads.snat.to", Known: true, Count: 1, Line: 16}))
	got.Files[0].Keys = nil
	g.Expect(*got).To(Equal(Settings{
		Backend: "iptables-legacy", Comments: "off", Guard: GuardAuto, NamesExemptions: true, NamesDropInvalid: true, ResyncInterval: 5 * time.Minute, FlowLogMiB: 256,
		Egress:  egress.Settings{Port: 8479, Mask: 0x103f},
		LogFile: "/var/log/masq.log", LogLevel: slog.LevelDebug, ConfigPaths: []string{"/etc/x"},
		Files: []FileSummary{{Name: "a"}},
		Base: policy.Policy{
			Network:          policy.Lists{Keep: one("10.0.0.0/8", 1), Masquerade: one("10.100.10.0/24", 2)},
			MasqueradeOrigin: at(3), MasqLinkLocal: true, MasqLinkLocalIPv6: true, RandomFully: policy.RandomOff,
			ToPorts: []policy.PortRange{{First: 1024, Last: 29999}, {First: 32768, Last: 65535}},
			SNAT: []policy.SNAT{{
				To: netip.MustParseAddr("192.0.2.9"), Destinations: prefixes("203.0.113.0/24"), Protocol: policy.TCP,
				Ports: []policy.PortRange{{First: 22, Last: 22}, {First: 8000, Last: 8100}}, Layer: policy.NetworkLayer, Origin: at(10),
			}},
			Interfaces: []string{"eth0", "ens*", "wg*"}, DropInvalid: true, YieldMark: 0x80,
		},
		Workloads: []Workload{{
			Match: []Condition{{"K8S_POD_NAMESPACE", []string{"bill*"}}}, Lists: policy.Lists{Keep: one("172.20.0.0/16", 15)},
			SNAT:        []policy.SNAT{{To: netip.MustParseAddr("2001:db8::9"), Layer: policy.WorkloadLayer, Origin: at(16)}},
			RandomFully: some(true), Origin: at(14),
		}},
		AllowRequests: Allowance{Keep: prefixes("172.16.0.0/12"), Masquerade: prefixes("10.0.0.0/9"), SNATTo: prefixes("192.0.2.8/30")},
	}))
}

func TestDefaults(t *testing.T) {
	g := NewWithT(t)
	g.Expect(*mustLoad(t, "{}")).To(Equal(Settings{
		Backend: "auto", Comments: "auto", Guard: GuardAuto, Sweep: true, ResyncInterval: time.Minute, FlowLogMiB: 256, ConfigPaths: []string{"/etc/cni/ip-masq.d"},
		Egress: egress.Settings{Port: 8479, Mask: 0x103f},
		Base:   policy.Policy{Masquerade: true, EnableIPv6: true, DropInvalid: true, YieldMark: 0x6000},
	}))

	wrapped, _ := Merge(&Source{}, &Source{}, true)
	g.Expect(wrapped.Base.MasqLinkLocal).To(BeTrue())
	g.Expect(wrapped.Base.RandomFully).To(Equal(policy.RandomOffByDefault))
	wrapped, _ = Merge(&Source{}, &Source{MasqLinkLocal: some(false), RandomFully: some(true)}, true)
	g.Expect(wrapped.Base.MasqLinkLocal).To(BeFalse())
	g.Expect(wrapped.Base.RandomFully).To(Equal(policy.RandomOn))
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func indent(text, by string) string {
	return by + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n"+by) + "\n"
}

func formsOfOnePolicy() map[string]string {
	const (
		plain     = "nonMasqueradeCIDRs:\n  - 10.8.0.0/15\n  - ::/0\nmasqLinkLocal: true\n"
		asJSON    = `{"nonMasqueradeCIDRs": ["10.8.0.0\/15", "::/0"], "masqLinkLocal": true}`
		configMap = "apiVersion: v1\nkind: ConfigMap\ndata:\n"
	)
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(plain) }
	return map[string]string{
		"plain":                      plain,
		"comments":                   "# über, 网络\n" + with("/15\n", "/15 # pods\n# - 10.1.0.0/16\n"),
		"CRLF":                       with("\n", "\r\n"),
		"CR":                         with("\n", "\r"),
		"byte-order mark":            "\ufeff" + plain,
		"UTF-16LE":                   inUTF16(plain, binary.LittleEndian),
		"UTF-16BE JSON":              inUTF16(asJSON, binary.BigEndian),
		"Latin-1 comment":            "# caf\xe9\n" + plain,
		"letter case":                with("nonMasqueradeCIDRs", "NonMasqueradeCidrs", "masqLinkLocal: true", "MASQLINKLOCAL: True"),
		"yes":                        with("true", "yes"),
		"quotes":                     with("true", `"true"`, "10.8.0.0/15", "'10.8.0.0/15'", "masqLinkLocal", `"masqLinkLocal"`),
		"stray spaces":               with(":\n", " :  \n", "10.8.0.0/15", `  " 10.8.0.0/15 "  `),
		"no-break spaces":            with(" ", "\u00a0"),
		"tabs":                       with("  - ", "\t-\t", ": ", ":\t"),
		"flow list":                  "nonMasqueradeCIDRs: [10.8.0.0/15, ::/0]\nmasqLinkLocal: true",
		"commas":                     "nonMasqueradeCIDRs: 10.8.0.0/15, ::/0,\nmasqLinkLocal: true",
		"document markers":           "---\n" + plain + "...\n---\n",
		"two documents":              with("masqLinkLocal", "---\nmasqLinkLocal"),
		"merge key":                  "<<: {masqLinkLocal: &on true, nonMasqueradeCIDRs: [10.1.0.0/16]}\n" + with("true", "*on"),
		"JSON":                       asJSON,
		"JSON with tabs":             "\n\t" + strings.ReplaceAll(asJSON, " ", "\n\t"),
		"JSON, last comma":           `{"nonMasqueradeCIDRs": ["10.8.0.0/15", "::/0",], "masqLinkLocal": true,}`,
		"$schema":                    "$schema: policy.schema.json\n" + plain,
		"ConfigMap":                  configMap + "  config: |\n" + indent(plain, "    ") + "---\napiVersion: apps/v1\nkind: DaemonSet\n",
		"ConfigMap, two keys":        configMap + "  ip-masq-b: 'nonMasqueradeCIDRs: ::/0'\n  ip-masq-a: |-\n" + indent(with("  - ::/0\n", ""), "    "),
		"ConfigMap as JSON":          fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "data": {"config": %q}}`, asJSON),
		"ConfigMap, no kind":         "apiVersion: v1\ndata:\n  config: |\n" + indent(plain, "    "),
		"our ConfigMap":              "kind: ConfigMap\nmetadata: {name: ip-masq}\ndata:\n  z.yaml: 'nonMasqueradeCIDRs: ::/0'\n  a.yaml: |-\n" + indent(with("  - ::/0\n", ""), "    "),
		"ConfigMap, one key":         configMap + "  ranges.yaml: |\n" + indent(plain, "    "),
		"the agent's ConfigMap":      "metadata: {name: ip-masq-agent}\n" + configMap + "  config: |\n" + indent(plain, "    "),
		"valuesContent":              "kind: HelmChartConfig\nspec:\n  valuesContent: |-\n    ipMasqAgent:\n      config:\n" + indent(plain, "        "),
		"valuesContent, agent alone": "kind: HelmChart\nmetadata: {name: ip-masq-agent}\nspec:\n  valuesContent: |\n    config: |\n" + indent(plain, "      "),
		"HelmRelease":                "kind: HelmRelease\nspec:\n  values:\n    ipMasqAgent:\n      config:\n" + indent(plain, "        "),
		"among other charts": "kind: HelmChart\nspec: {valuesContent: 'config: {a: ['}\n---\nkind: HelmChart\nspec: {valuesContent: 'ipMasqAgent: {enabled: true}'}\n---\n" +
			configMap + "  config: |\n" + indent(plain, "    "),
		"List":                         "apiVersion: v1\nkind: List\nitems:\n-\n" + indent(configMap+"  config: |\n"+indent(plain, "    "), "  "),
		"Helm":                         "ipam: {mode: kubernetes}\nipMasqAgent:\n  enabled: true\n  config:\n" + indent(plain, "    "),
		"Helm, deep subchart":          "a:\n b:\n  c:\n   ip-masq-agent:\n    config:\n" + indent(plain, "      "),
		"values in a ConfigMap":        configMap + "  values.yaml: |\n    bpf: {masquerade: true}\n    ipMasqAgent:\n      config:\n" + indent(plain, "        "),
		"own values in a ConfigMap":    "metadata: {name: ip-masq-values}\n" + configMap + "  values.yaml: |\n    config:\n" + indent(plain, "      "),
		"Argo CD":                      "kind: Application\nspec:\n  source:\n    helm:\n      values: |\n        ipMasqAgent:\n          config:\n" + indent(plain, "            "),
		"Argo CD, sources":             "kind: Application\nspec:\n  sources:\n  - {chart: a}\n  - helm:\n      valuesObject:\n        ipMasqAgent:\n          config:\n" + indent(plain, "            "),
		"Argo CD, our chart":           "kind: Application\nmetadata: {name: ip-masq}\nspec:\n  source:\n    helm:\n      valuesObject:\n        config:\n" + indent(plain, "          "),
		"helmfile":                     "releases:\n- name: cilium\n  values:\n  - ipMasqAgent:\n      config:\n" + indent(plain, "        "),
		"beside the agent's DaemonSet": "kind: DaemonSet\nmetadata: {name: ip-masq-agent}\nspec: {image: 'ip-masq-agent:v2', volumes: [{config: {}}]}\n---\n" + configMap + "  config: |\n" + indent(plain, "    "),
		"Helm subchart":                "cilium:\n  ipMasqAgent:\n    config:\n" + indent(plain, "      "),
		"Helm, agent alone":            "image: {tag: v2}\nconfig: |\n" + indent(plain, "  "),
	}
}

func TestEveryFormGivesTheSamePolicy(t *testing.T) {
	for name, text := range formsOfOnePolicy() {
		t.Run(name, func(t *testing.T) {
			g := NewWithT(t)
			got, warnings, err := load("{}", text)
			g.Expect(err).NotTo(HaveOccurred())
			g.Expect(warnings).To(BeEmpty())
			g.Expect(shown(got.Base.Network.Keep)).To(Equal("10.8.0.0/15 ::/0"))
			g.Expect(got.Base.MasqLinkLocal).To(BeTrue())
		})
	}
}

func TestARangeKnowsItsLine(t *testing.T) {
	for name, text := range formsOfOnePolicy() {
		want := strings.Count(text[:max(strings.Index(text, "10.8.0.0"), 0)], "\n") + 1
		if name == "CR" || name == "UTF-16LE" {
			want = 2
		}
		NewWithT(t).Expect(mustLoad(t, "{}", text).Base.Network.Keep[0].Origin).To(Equal(policy.Origin{File: "a", Line: want}), name)
	}
	inEntry := mustLoad(t, "{\n\"nonMasqueradeCIDRs\": [\"10.8.0.0/15\"]}").Base.Network.Keep[0]
	NewWithT(t).Expect(inEntry.Origin).To(Equal(policy.Origin{File: "conflist"}))
}

func TestRangesAndWarnings(t *testing.T) {
	for _, c := range []struct {
		text, keeps string
		warnings    []string
	}{
		{"nonMasqueradeCIDRs: [10.5.0.9, '2001:DB8::1']", "10.5.0.9/32 2001:db8::1/128", nil},
		{"nonMasqueradeCIDRs: [10.5.1.0/24, 10.5.0.0/16, 0.0.0.0/0]", "10.5.1.0/24 10.5.0.0/16 0.0.0.0/0", nil},
		{"nonMasqueradeCIDRs: [RFC1918]", "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16", nil},
		{"nonMasqueradeCIDRs: reserved", "100.64.0.0/10 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4", nil},
		{"nonMasqueradeCIDRs:\nmasqLinkLocal: true", "", nil},
		{"{}", "", nil},
		{"nonMasqueradeCIDRs: [10.5.6.7/16]", "10.5.0.0/16", []string{`a:1: nonMasqueradeCIDRs[0] "10.5.6.7/16" has host bits set, and is read as 10.5.0.0/16`}},
		{"", "", []string{"a: the file is empty"}},
		{"# nothing yet\n---\n", "", []string{"a: the file is empty"}},
		{"kind: ConfigMap\ndata: {config: ''}", "", []string{"a: the file is empty"}},
		{"resyncInterval: 1s\nmasqEverything: true", "", []string{`a:2: unknown key "masqEverything" is ignored`, "ip-masq-agent would have assumed rfc1918"}},
		{"gateways: {name: g, from: 10.1.0.0/16, nodes: {address: 10.2.1.2, to: }}", "", []string{"a:1: gateways.nodes.to is empty, so that node masquerades"}},
		{"workloads: {podSelector: {matchLabels: {v: 1.10, w: yes, x: '1.10', y1: 12, z: true}}}", "", []string{`"1.10" has no quotes`, `"yes" has no quotes`}},
		{"workloads: {podSelector: {matchExpressions: {key: v, operator: In, values: [010, 1.5]}}, match: {A: 1e3}}", "", []string{`"010" has no quotes`, `"1e3" has no quotes`}},
		{"masquerade:", "", []string{"a:1: masquerade has no value"}},
		{"snat: [{to: 192.0.2.9, destinations: []}]", "", []string{"matches all destinations"}},
		{"snat: [{to: 192.0.2.9, destinations: [10.0.0.0/8, 'fd00::/8']}]", "", []string{"outside the address family"}},
		{"sweep: false\nipMasqAgent: {enabled: false, config: {}}", "", []string{"a:2: enabled: false", `a:1: "sweep" is ignored`}},
	} {
		g := NewWithT(t)
		got, warnings, err := load("{}", c.text)
		g.Expect(err).NotTo(HaveOccurred(), c.text)
		g.Expect(shown(got.Base.Network.Keep)).To(Equal(c.keeps))
		g.Expect(warnings).To(HaveLen(len(c.warnings)), c.text)
		for i, want := range c.warnings {
			g.Expect(warnings[i].String()).To(ContainSubstring(want))
		}
	}
}

func badPolicies() []struct{ text, want string } {
	return []struct{ text, want string }{
		{"nonMasqueradeCIDRs:\n- 10.1.0.0/16\n-\nsweep: true", "a:3: nonMasqueradeCIDRs[1] is empty"},
		{`masqueradeCIDRs: [""]`, "a:1: masqueradeCIDRs[0] is empty"},
		{"nonMasqueradeCIDRs:\n- ${PODS}", `a:2: invalid nonMasqueradeCIDRs[0] "${PODS}"; nothing is expanded`},
		{"nonMasqueradeCIDRs:\n- {{ .Values.pods }}", "a:2: nonMasqueradeCIDRs[0] is an object"},
		{"nonMasqueradeCIDRs: [10.1.2/8]", `invalid nonMasqueradeCIDRs[0] "10.1.2/8"; use a range such as`},
		{"nonMasqueradeCIDRs: [010.1.0.0/16]", `"010.1.0.0/16"`},
		{"nonMasqueradeCIDRs: [10.0.0.0/33]", `"10.0.0.0/33"`},
		{"nonMasqueradeCIDRs: ['::ffff:10.0.0.0/104']", "without ::ffff:"},
		{"nonMasqueradeCIDRs: ['fe80::1%eth0']", "leave out the zone"},
		{"nonMasqueradeCIDRs:\n- fd00::", `quote one that ends in ":"`},
		{"nonMasqueradeCIDRs:\n- 10.1.0.0/16\n  - 10.2.0.0/16", `"10.1.0.0/16 - 10.2.0.0/16"`},
		{"nonMasqueradeCIDRs:\n- ! 10.1.0.0/16", `unknown YAML tag "!"`},
		{"nonMasqueradeCIDRs:\n- !include x", `unknown YAML tag "!include"`},
		{"nonMasqueradeCIDRs:\n  - 10.1.0.0/16\n\t- 10.2.0.0/16", "a:3: indented with a tab"},
		{"sweep: true\nnonMasqueradeCIDRs: [10.1.0.0/16", "not valid YAML or JSON"},
		{"nonMasqueradeCIDRs:10.1.0.0/16", `the document is "nonMasqueradeCIDRs:10.1.0.0/16"`},
		{"{masquerade:false}", "put a space after masquerade:"},
		{"- 10.1.0.0/16", "the document is a list"},
		{"```yaml\nsweep: true\n```", "a:1: not valid YAML or JSON: found character that cannot start any token; remove the lines with Markdown's"},
		{"// ours\n{\"sweep\": true}", "start comments with #"},
		{"s\x00w\x00", "NUL bytes"},
		{"nonMasqeradeCIDR: []", `a:1: unknown key "nonMasqeradeCIDR"; did you mean nonMasqueradeCIDRs?`},
		{"sweep: true\nSweep: false", `a:2: the key "sweep" is given twice (first at a:1)`},
		{`{"sweep": true, "sweep": true}`, "given twice"},
		{"nonMasqueradeCIDRs: [rfc1918]\nmasqueradeCIDRs: [10.0.0.0/8]", "a:1: 10.0.0.0/8 is in both nonMasqueradeCIDRs and masqueradeCIDRs (a:2)"},
		{"masquerade: maybe", `invalid masquerade "maybe"; use true, false or auto`},
		{"masquerade: [true]", "masquerade is a list; use a single value: true, false or auto"},
		{"toPorts: 2000-1000", `invalid toPorts "2000-1000"`},
		{"toPorts: 0-10", `invalid toPorts "0-10"`},
		{"toPorts: 65536", `invalid toPorts "65536"`},
		{"snat: [{destinations: [10.0.0.0/8]}]", `snat[0] has no "to"`},
		{"snat: [192.0.2.9]", `snat[0] is "192.0.2.9"`},
		{"snat: [{to: 0.0.0.0}]", `invalid snat[0].to "0.0.0.0"`},
		{"snat: [{to: 192.0.2.0/24}]", "at most 64 addresses"},
		{"snat: [{to: 192.0.2.9, ports: 22}]", "has ports but no protocol"},
		{"snat: [{to: 192.0.2.9, protocol: gre}]", "use tcp, udp or sctp"},
		{"snat: [{to: 192.0.2.9, destination: 10.0.0.0/8}]", "did you mean destinations?"},
		{"snat: [{to: 192.0.2.9, destinations: 'fd00::/8'}]", "no destination in the address family"},
		{`masqueradeInterfaces: ["eth0 -j ACCEPT"]`, "invalid masqueradeInterfaces[0]"},
		{`masqueradeInterfaces: ["eth0\n-F"]`, `"eth0\n-F"`},
		{`masqueradeInterfaces: [-j]`, "invalid masqueradeInterfaces[0]"},
		{`masqueradeInterfaces: [e*0]`, "only at the end"},
		{`masqueradeInterfaces: [sixteen-letters-]`, "at most 15"},
		{"workloads: [{randomFully: true}]", "workloads[0] has no match"},
		{"workloads: [{match: {A: 'x['}}]", "use a glob"},
		{"workloads: [{match: {A: [x, [y]]}}]", "is a list"},
		{"workloads: [{match: {A: x, A: y}}]", "given twice"},
		{"workloads: [{match: {A: '${TEAM}'}}]", "nothing is expanded"},
		{"workloads: [{match: {}, dropInvalid: true}]", "move it to the top level"},
		{"workloads: [{match: {}, masqueradeCIDRs: 10.0.0.1, nonMasqueradeCIDRs: 10.0.0.1}]", "is in both"},
		{"allowRequests: true", `allowRequests is "true"`},
		{"backend: ebpf", "use auto, nftables"},
		{"comments: some", "use auto, on or off"},
		{"yieldMark: 0600", "no leading zero"},
		{"yieldMark: 0x100000000", "32-bit"},
		{"resyncInterval: 60", "with its unit"},
		{"logFile: masq.log", "absolute path"},
		{"logLevel: loud", "use debug, info"},
		{"dataDir: /tmp", "move it to the conflist"},
		{"configPaths: [/tmp]", "move it to the conflist"},
		{"apiVersion: v1\nkind: ConfigMap\ndata: {settings: x, more: y}", "no ConfigMap here has a policy"},
		{"kind: ConfigMap\ndata:\n  config: |\n    sweep: true\n    masquerade: 7", `a:5: invalid masquerade "7"`},
		{"kind: ConfigMap\ndata: {config: '{}', config: '{}'}", "given twice"},
		{"ipMasqAgent: {nonMasqueradeCIDRs: [10.0.0.0/8]}", "ipMasqAgent has no config"},
		{"&loop {<<: *loop}", "nested more than 32 levels"},
	}
}

func TestBadPolicyNamesTheCause(t *testing.T) {
	for _, bad := range badPolicies() {
		t.Run(bad.want, func(t *testing.T) {
			_, _, err := load("{}", bad.text)
			NewWithT(t).Expect(err).To(MatchError(ContainSubstring(bad.want)), bad.text)
			checkRefusal(t, err)
		})
	}
}

func TestSourcesAreMerged(t *testing.T) {
	g := NewWithT(t)
	got := mustLoad(t,
		`{"nonMasqueradeCIDRs": ["10.1.0.0/16"], "masqLinkLocalIPv6": true, "backend": "nftables", "sweep": false, "toPorts": "1-9", "masqueradeInterfaces": ["a"]}`,
		"{nonMasqueradeCIDRs: 10.2.0.0/16, masqLinkLocal: true, backend: iptables, masquerade: false, toPorts: 20-29}",
		"{nonMasqueradeCIDRs: 10.3.0.0/16, masqLinkLocal: false, masqLinkLocalIPv6: false, masquerade: true, masqueradeInterfaces: b}")
	g.Expect(shown(got.Base.Network.Keep)).To(Equal("10.1.0.0/16 10.2.0.0/16 10.3.0.0/16"))
	g.Expect(got.Base.Interfaces).To(Equal([]string{"a", "b"}))
	g.Expect([]bool{got.Base.MasqLinkLocal, got.Base.MasqLinkLocalIPv6, got.Base.Masquerade, got.Sweep}).To(Equal([]bool{true, true, true, false}))
	g.Expect(got.Base.MasqueradeOrigin).To(Equal(policy.Origin{File: "b", Line: 1}))
	g.Expect(got.Base.ToPorts).To(Equal([]policy.PortRange{{First: 20, Last: 29}}))
	g.Expect(got.Backend).To(Equal("iptables"))
	g.Expect(mustLoad(t, `{"yieldMark": 16384.0}`).Base.YieldMark).To(BeEquivalentTo(0x4000))
	g.Expect(mustLoad(t, `{"masqueradeInterfaces": ["eth0", "*"]}`).Base.Interfaces).To(BeNil())

	_, _, err := load(`{"masqueradeCIDRs": ["10.1.0.0/16"]}`, "nonMasqueradeCIDRs: [10.1.0.0/16]")
	g.Expect(err).To(MatchError(ContainSubstring("a:1: 10.1.0.0/16 is in both nonMasqueradeCIDRs and masqueradeCIDRs (conflist)")))
}

func TestAMatchWithCommasIsAList(t *testing.T) {
	for text, want := range map[string][]string{
		"web, billing": {"web", "billing"}, "web,": {"web"}, "a[,x], b": {"a[,x]", "b"}, `a\,b`: {`a\,b`}, "": {""},
	} {
		got := mustLoad(t, "{}", "workloads: {match: {K8S_POD_NAMESPACE: '"+text+"'}}")
		NewWithT(t).Expect(got.Workloads[0].Match[0].Globs).To(Equal(want), text)
	}
}
