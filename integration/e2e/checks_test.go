//go:build e2e

package e2e_test

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const (
	defaultPolicyFile = "/etc/cni/ip-masq.d/policy.yaml"
	exemptIntranet    = "nonMasqueradeCIDRs: [10.240.0.0/16]\n"
)

// backendMarks holds, for each back end, a command whose output names our
// rules only if they are in that back end.
var backendMarks = map[string]string{
	"nftables":        "nft list tables | grep -cx 'table inet cni_ip_masq' && ! iptables-nft-save | grep -c CNI-IPM",
	"iptables-nft":    "iptables-nft-save | grep -c CNI-IPM",
	"iptables-legacy": "iptables-legacy-save | grep -c CNI-IPM",
}

// backendsInUse returns the back ends that hold rules of ours.
func backendsInUse(m *harness.Machine) (names []string) {
	for name, script := range backendMarks {
		if _, err := m.Try("sh", "-c", script); err == nil {
			names = append(names, name)
		}
	}
	return names
}

// conflist is a CNI network configuration that a spec can vary.
type conflist struct {
	CNIVersion string           `json:"cniVersion"`
	Name       string           `json:"name"`
	Plugins    []map[string]any `json:"plugins"`
}

func parseConflist(text string) (list conflist) {
	GinkgoHelper()
	Expect(json.Unmarshal([]byte(text), &list)).To(Succeed())
	return list
}

func exampleConflist(name string) conflist {
	GinkgoHelper()
	return parseConflist(harness.ProjectFile("conflist-examples/" + name + ".conflist"))
}

// with returns the list with the keys of a JSON object set in one plugin's entry.
func (c conflist) with(pluginType, settings string) conflist {
	GinkgoHelper()
	c.Plugins = slices.Clone(c.Plugins)
	i := slices.IndexFunc(c.Plugins, func(entry map[string]any) bool { return entry["type"] == pluginType })
	Expect(i).NotTo(Equal(-1), "%s has no %s", c.Name, pluginType)
	var changes map[string]any
	Expect(json.Unmarshal([]byte(settings), &changes)).To(Succeed())
	c.Plugins[i] = maps.Clone(c.Plugins[i])
	maps.Copy(c.Plugins[i], changes)
	return c
}

func (c conflist) text() string {
	GinkgoHelper()
	text, err := json.MarshalIndent(c, "", "  ")
	Expect(err).NotTo(HaveOccurred())
	return string(text)
}

// workload is a running container, as far as packets can tell.
type workload struct {
	machine *harness.Machine
	// enter is the command that runs its arguments in the container's network.
	enter []string
}

// seenBy returns the source address that a listener sees on a new connection.
func (w workload) seenBy(listener string) (string, error) {
	return w.machine.Try(append(slices.Clone(w.enter), "busybox", "nc", "-w", "3", listener, harness.SourcePort)...)
}

// expectExempting proves that the intranet sees own, and the rest the node.
func (w workload) expectExempting(own string) {
	GinkgoHelper()
	Expect(w.seenBy(harness.Intranet)).To(Equal(own), "at the exempt range")
	Expect(w.seenBy(harness.Internet)).To(Equal(w.machine.Addr), "elsewhere")
}

// nameServer is a script that answers TCP and UDP on port 80 with its $0.
const nameServer = `socat -t 10 UDP4-RECVFROM:80,fork "SYSTEM:read line; echo $0" & exec busybox nc -ll -p 80 -e echo "$0"`

// expectAnswerer proves who answers a port of a machine, over TCP and UDP.
func expectAnswerer(outside *harness.Outside, m *harness.Machine, port int, name string) {
	GinkgoHelper()
	Expect(outside.Fetch(m.Addr, strconv.Itoa(port))).To(Equal(name), "at TCP port %d", port)
	Expect(outside.FetchUDP(m.Addr, strconv.Itoa(port))).To(Equal(name), "at UDP port %d", port)
}

// saveRules saves a machine's IPv4 rules and our table, as a distribution does at shutdown.
func saveRules(m *harness.Machine) (restore func()) {
	GinkgoHelper()
	m.Sh(`iptables-save >/etc/saved.v4; nft list table inet cni_ip_masq >/etc/saved.nft 2>/dev/null || true`)
	return func() {
		GinkgoHelper()
		m.Sh(`iptables-restore </etc/saved.v4; [ ! -s /etc/saved.nft ] || nft -f /etc/saved.nft`)
	}
}

// rulesOn returns a machine's rules from each tool that its kernel supports.
func rulesOn(m *harness.Machine) string {
	GinkgoHelper()
	return m.Sh(`iptables-legacy-save; ip6tables-legacy-save
		if nft list tables >/dev/null 2>&1; then iptables-nft-save; ip6tables-nft-save; nft list ruleset; fi`)
}

// chainsOn returns the distinct names in a machine's rules that match pattern.
func chainsOn(m *harness.Machine, pattern string) []string {
	GinkgoHelper()
	names := regexp.MustCompile(pattern).FindAllString(rulesOn(m), -1)
	slices.Sort(names)
	return slices.Compact(names)
}

// The chains that the reference plugins make for each container.
const (
	bridgeChains  = `CNI-[0-9a-f]{24}`
	portmapChains = `CNI-DN-[0-9a-f]{21}`
)

func expectNothingOfOurs(m *harness.Machine) {
	GinkgoHelper()
	Expect(chainsOn(m, `CNI-IPM\S*|cni_ip_masq`)).To(BeEmpty(), "rules are left")
	Expect(m.Sh(`cd /var/lib/cni/ip-masq; find . -path './attachments/*' -o -path './addresses/*'`)).
		To(BeEmpty(), "records are left")
}
