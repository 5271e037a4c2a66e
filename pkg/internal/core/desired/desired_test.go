package desired_test

import (
	"errors"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

var (
	nftables             = backend.RuleSet{Backend: backend.NFTables}
	iptables4, iptables6 = backend.RuleSetOf(backend.IPTablesNFT, plan.IPv4), backend.RuleSetOf(backend.IPTablesNFT, plan.IPv6)
)

func running(id string, on backend.Name, addresses ...string) inventory.Member {
	r := record(id, addresses...)
	r.Backend, r.Layout = on, plan.CurrentLayout
	return inventory.Member{
		Record: r, Revision: &revisions.Revision{ID: "first", Settings: &config.Settings{}},
		Policy: policy.Policy{Masquerade: true, EnableIPv6: true},
	}
}

func stateOf(members ...inventory.Member) desired.State {
	return desired.State{Members: members, Sets: &plan.Sets{}}
}

func entryOf(id string, addresses ...string) OmegaMatcher {
	var each []any
	for _, addr := range addrs(addresses...) {
		each = append(each, HaveField("Addr", addr))
	}
	return And(HaveField("Names.ContainerID", id), HaveField("Addresses", ConsistOf(each...)))
}

func TestTheLaterOfTwoClaimantsHasAnAddress(t *testing.T) {
	g := NewWithT(t)
	oldest, older := running("oldest", backend.NFTables, "10.0.0.2"), running("older", backend.NFTables, "10.0.0.2", "fd00::2")
	change := stateOf(oldest, older, running("newest", backend.NFTables, "10.0.0.2")).Rules(nftables)
	g.Expect(change.Put).To(ConsistOf(entryOf("newest", "10.0.0.2"), entryOf("older", "fd00::2")))
	g.Expect(change.Remove).To(ConsistOf(oldest.Record.Key()))
}

func TestEachFamilyHasItsRuleSet(t *testing.T) {
	g := NewWithT(t)
	m := running("web", backend.IPTablesNFT, "10.0.0.2", "fd00::2")
	g.Expect(stateOf(m).RuleSets()).To(ConsistOf(iptables4, iptables6))
	g.Expect(stateOf(m).Rules(iptables6).Put).To(ConsistOf(entryOf("web", "fd00::2")))

	m.Policy.EnableIPv6, m.Record.IPv4Missing.Native = false, true
	g.Expect(stateOf(m).RuleSets()).To(ConsistOf(nftables, iptables4))
	g.Expect(stateOf(m).Rules(iptables6).Remove).To(ConsistOf(m.Record.Key()))
}

func TestAMemberWhosePolicyIsLostKeepsItsRules(t *testing.T) {
	lost := inventory.Member{Record: running("web", backend.NFTables, "10.0.0.2").Record, Lost: errors.New("lost")}
	NewWithT(t).Expect(stateOf(lost).Rules(nftables)).To(BeZero())
}

func TestOnlyOtherRulesMakeADifference(t *testing.T) {
	g := NewWithT(t)
	before, after := running("web", backend.NFTables, "10.0.0.2"), running("web", backend.NFTables, "10.0.0.2")
	after.Revision.ID = "second"
	g.Expect(stateOf().Differ(before, after)).To(BeFalse())
	after.Policy.Masquerade = false
	g.Expect(stateOf().Differ(before, after)).To(BeTrue())
}

func TestPathsComeFromMembersThatDivertAndFromRoles(t *testing.T) {
	plain, a, b := running("plain", backend.NFTables), running("a", backend.NFTables), running("b", backend.NFTables)
	plain.Revision.ID = "plain"
	a.Policy.SNAT = []policy.SNAT{{Gateway: "out"}}
	b.Policy.SNAT = []policy.SNAT{{Gateway: "out"}, {Interface: "eth1"}, {To: addrs("192.0.2.9")[0]}}
	role := desired.Role{Network: "jobs", Revision: &revisions.Revision{ID: "serving", Settings: &config.Settings{}}}
	NewWithT(t).Expect(stateOf(plain, a, b).Egress([]desired.Role{role})).To(Equal([]egress.Source{
		{Network: "pods", Revision: "first", Settings: &egress.Settings{}, Entries: []policy.SNAT{{Gateway: "out"}, {Interface: "eth1"}}},
		{Network: "jobs", Revision: "serving", Settings: &egress.Settings{}, Current: true},
	}))
}

func TestOnlyTheCallsOfLiveContainersAreWanted(t *testing.T) {
	web := record("web", "10.0.0.2")
	own := records.Call{Attachment: web.Attachment, Addresses: addrs("10.0.0.2")}
	earlier := records.Call{Attachment: web.Attachment, Addresses: addrs("10.0.0.9")}
	dead := records.Call{Attachment: record("dead").Attachment, Addresses: addrs("10.0.0.3")}
	NewWithT(t).Expect(desired.Calls([]*records.Record{web}, []records.Call{earlier, own, dead})).To(ConsistOf(own))
}
