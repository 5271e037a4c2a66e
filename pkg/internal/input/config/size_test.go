package config

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// snatEntries writes a list in JSON whose entries take turns with some addresses.
func snatEntries(entries, first, addresses int) string {
	var list []string
	for i := range entries {
		n := first + i%addresses
		list = append(list, fmt.Sprintf(`{"to": "198.18.%d.%d", "destinationCIDRs": ["10.1.%d.%d"]}`, n/200, 1+n%200, i/200, i%200))
	}
	return `"snat": [` + strings.Join(list, ",\n") + "]"
}

func TestS10PairsOfAddressAndPortRangeAreLimited(t *testing.T) {
	var ranges []string
	for i := range maxToPorts {
		ranges = append(ranges, fmt.Sprintf("%d-%d", 2000+10*i, 2005+10*i))
	}
	ports := fmt.Sprintf(`"toPorts": %q`, strings.Join(ranges, ","))
	object := func(keys ...string) string { return "{" + strings.Join(keys, ", ") + "}" }
	workloads := func(snat ...string) string {
		for i := range snat {
			snat[i] = object(fmt.Sprintf(`"match": {"APP": "%d"}`, i), snat[i])
		}
		return `"workloads": [` + strings.Join(snat, ", ") + "]"
	}
	for name, c := range map[string]struct{ entry, file, refusedAt string }{
		"addresses that repeat":         {"{}", object(ports, snatEntries(2000, 0, 500)), ""},
		"one too many":                  {"{}", object(ports, snatEntries(600, 0, 600)), "a:501"},
		"only in the sum":               {object(ports), object(snatEntries(501, 0, 501)), "a:501"},
		"toPorts that a file narrows":   {object(ports, snatEntries(501, 0, 501)), `toPorts: 2000-2999`, ""},
		"a workload with the network":   {object(ports, snatEntries(499, 0, 499)), object(workloads(snatEntries(2, 499, 2))), "a:2"},
		"workloads, each by itself":     {object(ports), object(workloads(snatEntries(500, 0, 500), snatEntries(500, 500, 500))), ""},
		"a workload with the same ones": {object(ports, snatEntries(500, 0, 500)), object(workloads(snatEntries(500, 0, 500))), ""},
	} {
		t.Run(name, func(t *testing.T) {
			g := NewWithT(t)
			if _, _, err := load(c.entry, c.file); c.refusedAt == "" {
				g.Expect(err).NotTo(HaveOccurred())
			} else {
				g.Expect(err).To(MatchError(HavePrefix(c.refusedAt + ": snat has more than 500 addresses for the 64 ranges of toPorts")))
			}
		})
	}
}
