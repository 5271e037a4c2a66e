// Package plantest has the policies whose rules the back ends' golden tests pin.
package plantest

import (
	"net/netip"
	"os"
	"testing"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/policy"
)

// Case is a policy, and a name for it.
type Case struct {
	Name   string
	Policy policy.Policy
}

func ranges(texts ...string) (list []policy.Range) {
	for _, text := range texts {
		list = append(list, policy.Range{Prefix: netip.MustParsePrefix(text)})
	}
	return list
}

// Cases returns the defaults, a served network, and a policy with every kind of rule but those of gateways.
func Cases() []Case {
	served, rich := policy.Default(), policy.Default()
	served.Auto, served.Served, served.Masquerade = true, true, false
	served.Network.Keep = ranges("10.240.0.0/16", "fd00:240::/32")
	rich.Network = policy.Lists{Keep: ranges("10.0.0.0/8", "fd00::/8"), Masquerade: ranges("10.100.10.0/24")}
	rich.Interfaces = []string{"eth*"}
	rich.ToPorts = []policy.PortRange{{First: 2000, Last: 2999}, {First: 5000, Last: 6999}}
	rich.SNAT = []policy.SNAT{{
		To: netip.MustParseAddr("192.0.2.9"), Destinations: []netip.Prefix{netip.MustParsePrefix("10.50.0.0/24")},
		Protocol: policy.TCP, Ports: []policy.PortRange{{First: 8000, Last: 8100}},
	}}
	return []Case{{"defaults", policy.Default()}, {"served", served}, {"rich", rich}}
}

// Compile returns the case's program for a dual-stack container.
func (c Case) Compile(target plan.Target) plan.Program {
	target.Network = "pods"
	own := []netip.Prefix{netip.MustParsePrefix("10.244.1.2/24"), netip.MustParsePrefix("fd00:244:1::2/64")}
	return plan.Compile(&c.Policy, policy.Container{Addresses: own}, target, &plan.Sets{})
}

// ExpectGolden compares text with a file in testdata. With UPDATE_GOLDEN set, it writes the file.
func ExpectGolden(t *testing.T, name, text string) {
	t.Helper()
	path := "testdata/" + name
	if os.Getenv("UPDATE_GOLDEN") != "" {
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(path); err != nil || string(want) != text {
		t.Errorf("the rules differ from %s (%v). If that is meant, raise plan.CurrentLayout, run this test with UPDATE_GOLDEN=1, and read the diff", path, err)
	}
}
