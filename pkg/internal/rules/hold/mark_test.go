package hold

import (
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/rules/egress"
)

func TestAPacketForAGatewayIsNotTakenForAnUnknownSenders(t *testing.T) {
	g := NewWithT(t)
	g.Expect(egress.Mask(0x103f).Route(1).Value & Mark).To(BeZero())
	g.Expect(egress.AnyTagValue & Mark).To(BeZero())
}
