package cli

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

const whatIfConflist = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "ipam": {"subnet": "10.244.1.0/24", "routes": [{"dst": "10.244.0.0/16"}]}},
	{"type": "ip-masq", "configPaths": [], "toPorts": "1024-2047,4096-8191", "masqueradeInterfaces": ["up*"],
	 "nonMasqueradeCIDRs": ["10.240.0.0/16"],
	 "snat": [{"to": "192.0.2.22", "protocol": "tcp", "ports": [22]}],
	 "allowRequests": {"masqueradeCIDRs": ["10.0.0.0/8"]},
	 "workloads": [{"match": {"TEAM": "a"}, "nonMasqueradeCIDRs": ["0.0.0.0/0"]}]}]}`

// whatIf names the interface, so that the machine's own routes do not matter.
func whatIf(t *testing.T, args string) outcome {
	t.Helper()
	inFolderWith(t, map[string]string{"c": whatIfConflist})
	return runTool(t, strings.Fields("explain --conflist c --out-interface uplink9 "+args)...)
}

func TestExplainWhatIf(t *testing.T) {
	for args, want := range map[string]string{
		"10.244.1.5 10.240.0.9":                                           "nonMasqueradeCIDRs has 10.240.0.0/16 (network layer, c:4)",
		"10.244.1.5 10.244.1.77":                                          "Because:    own subnet",
		"10.244.1.5 10.244.2.77":                                          "10.244.0.0/16 is the cluster range",
		"10.244.1.5 169.254.10.1":                                         "is link-local, and masqLinkLocal is false",
		"10.244.1.5 203.0.113.9:80":                                       "the address of uplink9, from a port in 1024-2047 or 4096-8191\nBecause:    no list holds the destination, and masquerade is true",
		"10.244.1.5 203.0.113.9 -p icmp":                                  "Unless:     another program's NAT rule",
		"10.244.1.5 203.0.113.9":                                          "some snat entries go by port",
		"10.244.1.5 10.244.1.77 --dnat":                                   "Verdict:    yield",
		"10.244.1.5 10.240.0.9 --mark 0xca6c":                             "Otherwise:  keep, if no other rule takes it",
		"10.244.1.5 10.240.0.9 --mark 16384":                              "the packet has a bit of yieldMark",
		"10.244.1.5 203.0.113.9 --arg TEAM=a":                             "0.0.0.0/0 (workload layer, c:7)",
		"10.244.1.5 203.0.113.9 --out-interface tunnel9":                  "masqueradeInterfaces does not name",
		"10.244.1.5 10.240.0.9 --arg IP_MASQ_MASQUERADE_CIDRS=10.0.0.0/8": "masqueradeCIDRs has 10.0.0.0/8 (request layer)",
		"10.9.0.5 10.9.0.77":                                              "write the address with its length",
		"10.9.0.5/24 10.9.0.77":                                           "own subnet",
	} {
		t.Run(args, func(t *testing.T) {
			got := whatIf(t, args)
			NewWithT(t).Expect(got.status).To(Equal(0), got.stderr)
			NewWithT(t).Expect(got.stdout).To(ContainSubstring(want))
		})
	}
}

func TestExplainAsJSON(t *testing.T) {
	NewWithT(t).Expect(whatIf(t, "--json 10.244.1.5 [::ffff:203.0.113.9]:22").stdout).To(MatchJSON(`{
		"network": "pods", "containerID": "", "ifName": "", "protocol": "tcp", "source": "10.244.1.5", "destination": "203.0.113.9", "port": 22,
		"outInterface": "uplink9", "verdict": "snat", "seenAs": "192.0.2.22", "late": false,
		"sourcePorts": [{"first": 1024, "last": 2047}, {"first": 4096, "last": 8191}],
		"setting": "snat", "layer": "network", "file": "c", "line": 5, "drift": [], "notes": []}`))
}

func TestReportsRefuseWrongUsage(t *testing.T) {
	for args, want := range map[string]string{
		"explain web":                                    "accepts 2 arg(s)",
		"explain web example..org":                       "names are not looked up",
		"explain web 192.0.2.7:65536":                    "invalid address",
		"explain web 192.0.2.7 -p gre":                   "invalid --protocol",
		"explain web 192.0.2.7 --mark x":                 "invalid --mark",
		"explain web 192.0.2.7 --arg A=b":                "--arg needs --conflist",
		"explain --conflist c web 192.0.2.7":             "give an address",
		"explain --conflist c fd00::2 192.0.2.7":         "in the family of 192.0.2.7",
		"explain --conflist c 10.0.0.2 10.0.0.3 --arg A": "use KEY=VALUE",
		"flows web": "invalid address",
	} {
		got := runTool(t, strings.Fields(args)...)
		NewWithT(t).Expect(got.status).To(Equal(2), args)
		NewWithT(t).Expect(got.stderr).To(ContainSubstring(want))
	}
}

func TestExplainKnowsFlannelsRanges(t *testing.T) {
	const list = `{"cniVersion": "0.3.1", "name": "cbr0", "plugins": [{"type": "flannel", "subnetFile": "subnet.env"}, {"type": "ip-masq", "configPaths": []}]}`
	g := NewWithT(t)
	explain := func(args string) string {
		return runTool(t, strings.Fields("explain --conflist c --out-interface uplink9 "+args)...).stdout
	}
	inFolderWith(t, map[string]string{"c": list, "subnet.env": "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_SUBNET=10.42.3.1/24\n" +
		"FLANNEL_IPV6_NETWORK=fd42::/48\nFLANNEL_IPV6_SUBNET=fd42:0:0:3::1/64\n"})
	g.Expect(explain("10.42.3.7 10.42.9.2")).To(And(ContainSubstring("Verdict:    keep"), ContainSubstring("10.42.0.0/16 is the cluster range")), "S6")
	g.Expect(explain("fd42:0:0:3::7 fd42:0:0:9::2")).To(ContainSubstring("fd42::/48 is the cluster range"))
	g.Expect(explain("10.42.3.7 10.43.9.2")).To(ContainSubstring("Verdict:    masquerade"))

	inFolderWith(t, map[string]string{"c": list})
	g.Expect(explain("10.42.3.7/24 10.42.9.2")).To(ContainSubstring("not known without subnet.env"))
}
