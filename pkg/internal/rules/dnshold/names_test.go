package dnshold

import (
	"fmt"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/policy"
)

func TestTooManyWildcardsGiveWayToTheirParents(t *testing.T) {
	g := NewWithT(t)
	hosts := policy.Hosts{"exact.example", "*.other.example"}
	for i := range 998 {
		hosts = append(hosts, fmt.Sprintf("*.n%d.partner.example", i))
	}
	g.Expect(suffixesOf(hosts[:1+mostWildcards])).To(And(HaveLen(mostWildcards), ContainElement("n0.partner.example")))
	g.Expect(suffixesOf(hosts)).To(ConsistOf("other.example", "partner.example"))

	for i := range hosts {
		hosts[i] = fmt.Sprint("*.top", i)
	}
	g.Expect(suffixesOf(hosts)).To(ConsistOf(""))
}
