package main

import (
	"fmt"
	"log"
	"net/netip"
	"strings"

	"ip-masq/integration/lab"
)

// poolSetting is an snat entry's to, and its sticky.
type poolSetting struct {
	name, to string
	sticky   bool
}

// poolsReport counts new flows through pools, and in the same rounds through one address.
func (b *bench) poolsReport() (text string, missed int) {
	log.Print("Counting new flows through pools.")
	const small, large = "203.0.113.32/30", "203.0.113.64/26"
	single := poolSetting{to: "203.0.113.9/32", sticky: true}
	pools := []poolSetting{
		{"New flows per second through 4 addresses ÷ through one", small, true},
		{"The same through 64", large, true},
		{"Through 4, with `sticky: false`", small, false},
		{"Through 64, with `sticky: false`", large, false},
	}
	ratios := map[string]map[poolSetting]samples{}
	for _, backend := range []lab.Backend{lab.Nftables, lab.NFT} {
		ratios[backend.Name] = b.poolRatios(backend, single, pools)
	}
	var targets []target
	for _, pool := range pools {
		measure := func(backend string) float64 { return ratios[backend][pool].median() }
		targets = append(targets, target{name: pool.name, measure: measure, limits: [2]float64{0.9, 0.9}, atLeast: true})
	}
	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s.\n\n", machine())
	missed = writeTargets(&out, targets)
	return out.String(), missed
}

func (b *bench) poolRatios(backend lab.Backend, single poolSetting, pools []poolSetting) map[poolSetting]samples {
	defer b.closeNodes()
	rates := map[poolSetting]func() float64{}
	for _, s := range append([]poolSetting{single}, pools...) {
		node := b.newNode()
		check(node.WriteFile(policyFile, fmt.Sprintf("snat: [{to: %s, sticky: %t}]", s.to, s.sticky)))
		pod := must(node.RunContainer("pod", lab.NewNetwork(networkName, bridge(), backend.Plugin("{}"))))
		if seen := must(pod.SeenBy(unlisted)); !netip.MustParsePrefix(s.to).Contains(netip.MustParseAddr(seen)) {
			check(fmt.Errorf("%s: the flows to be counted leave as %s, not from %s", backend.Name, seen, s.to))
		}
		rates[s] = func() float64 {
			rate := flowsPerSecond(pod, udpFlows)
			// All nodes share the kernel's hash table, so none may leave entries to the next.
			check(node.Sh("conntrack -F 2>/dev/null"))
			return rate
		}
	}
	ratios := map[poolSetting]samples{}
	for range 21 {
		base := rates[single]()
		for _, pool := range pools {
			ratios[pool] = append(ratios[pool], rates[pool]()/base)
		}
	}
	return ratios
}
