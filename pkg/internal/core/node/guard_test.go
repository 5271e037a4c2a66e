package node_test

import (
	"testing"

	. "github.com/onsi/gomega"
)

// The fake kernel has no nftables tables to guard with.

func TestAKernelThatCannotGuardFailsAnADDThatDemandsIt(t *testing.T) {
	f := newFixture(t)
	f.writePolicy("guardAddresses: true")
	for range 2 {
		f.Expect(f.start("web", 2)).To(MatchError(ContainSubstring("guardAddresses true cannot work on this node: the kernel lacks nftables")))
		f.Expect(f.recorded()).To(BeEmpty())
		f.Expect(f.ruled(nftables)).To(BeEmpty())
	}
}

func TestAKernelThatCannotGuardServesContainersUnderAuto(t *testing.T) {
	f := newFixture(t)
	f.writePolicy("snat: [{to: 192.0.2.9}]")
	f.run("web", "db")
	f.Expect(f.ruled(nftables)).To(ConsistOf("web", "db"))
	f.Expect(f.check("web")).To(Succeed())
	f.Expect(f.sync().Faults).To(BeEmpty())
}
