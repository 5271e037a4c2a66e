package config

import (
	"fmt"
	"net/netip"

	"ip-masq/pkg/policy"
)

// maxSNATPairs bounds the one part of a program that grows as a product. A NAT
// rule names an address and a range of ports together, so each pair of them
// costs a rule for each of three protocols: about 100,000 at the limit.
const maxSNATPairs = 32_000

// CheckSize refuses a container's policy if its rules would be too many to load.
// Reading the settings does so too, but cannot see what a request adds.
func CheckSize(p *policy.Policy) error {
	return checkPairs(p.SNAT, nil, p.ToPorts)
}

// checkSize covers the network's policy and each workload's.
func checkSize(entry, files *Source) error {
	snat, workloads := join(entry.SNAT, files.SNAT), join(entry.Workloads, files.Workloads)
	if err := checkPools(snat, workloads); err != nil {
		return err
	}
	return checkPairs(snat, workloads, last(entry.ToPorts, files.ToPorts).Value)
}

func checkPairs(snat []policy.SNAT, workloads []Workload, toPorts []policy.PortRange) error {
	if len(toPorts) == 0 {
		return nil
	}
	shared, err := countAddresses(snat, nil, len(toPorts))
	for i := 0; err == nil && i < len(workloads); i++ {
		_, err = countAddresses(workloads[i].SNAT, shared, len(toPorts))
	}
	return err
}

// countAddresses returns those that are not in shared. Its error is at the first entry too many.
func countAddresses(snat []policy.SNAT, shared map[netip.Addr]bool, ranges int) (map[netip.Addr]bool, error) {
	own, most := map[netip.Addr]bool{}, maxSNATPairs/ranges
	for _, entry := range snat {
		for _, addr := range entry.Sources().Addresses {
			if !shared[addr] {
				own[addr] = true
			}
		}
		if len(shared)+len(own) > most {
			return nil, invalid(entry.Origin,
				fmt.Sprintf("snat has more than %d addresses for the %d ranges of toPorts; the limit is %d pairs", most, ranges, maxSNATPairs),
				"use fewer snat addresses, or fewer and wider ranges in toPorts")
		}
	}
	return own, nil
}
