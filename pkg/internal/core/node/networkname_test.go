package node_test

import (
	"testing"

	. "github.com/onsi/gomega"
)

// The fixture's ADD gives no NETWORK_NAME, as an earlier release's did not.
func TestSyncMatchesTheNetworkOfARecordThatLacksItsName(t *testing.T) {
	f := newFixture(t)
	f.run("web")
	f.writePolicy("workloads: [{match: {NETWORK_NAME: other}, nonMasqueradeCIDRs: [10.240.0.0/16]}]")
	f.Expect(f.sync().Moved).To(BeEmpty())
	f.writePolicy("workloads: [{match: {NETWORK_NAME: pods}, nonMasqueradeCIDRs: [10.240.0.0/16]}]")
	f.Expect(f.sync().Moved).To(ConsistOf(attachment("web")))
}
