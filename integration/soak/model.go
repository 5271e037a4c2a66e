package main

import (
	"fmt"

	"ip-masq/integration/lab"
)

var destinations = [...]string{"10.240.0.9", "203.0.113.9", "fd00:240::9", "2001:db8:113::9"}

// own stands for the container's address among the sources of a policy.
const own = ""

// policy is a setting, and the source that each of the destinations sees.
type policy struct {
	settings string
	sources  [len(destinations)]string
}

var policies = []*policy{
	{`{}`, [...]string{lab.NodeV4, lab.NodeV4, lab.NodeV6, lab.NodeV6}},
	{`{"nonMasqueradeCIDRs": ["10.240.0.0/16", "fd00:240::/32"]}`, [...]string{own, lab.NodeV4, own, lab.NodeV6}},
	{`{"nonMasqueradeCIDRs": ["203.0.113.0/24"], "snat": [{"to": "192.0.2.9"}, {"to": "2001:db8:1::9"}]}`,
		[...]string{lab.SpareV4, own, lab.SpareV6, lab.SpareV6}},
	// No long-lived container has this one, so its shared rules come and go.
	{`{"nonMasqueradeCIDRs": ["0.0.0.0/0"], "masqueradeCIDRs": ["10.0.0.0/8"], "toPorts": "2000-29999,40000-59999"}`,
		[...]string{lab.NodeV4, own, lab.NodeV6, lab.NodeV6}},
}

// noRules is what a container shows after its DEL.
var noRules = &policy{settings: "none"}

// slot is the model of one container ID, which is used again and again.
type slot struct {
	id string
	// container is nil while the ID is not running.
	container *lab.Container
	// address is the last part of both its addresses.
	address int
	// policy is nil after a killed call, which may or may not have taken effect.
	policy *policy
	// port may be noPort. published says that portmap's rules for it must be there.
	port      hostPort
	published bool
	// leaked says that the ID's last container left the leases of address behind.
	leaked bool
}

// serving reports whether the container's whole ADD is known to be in force.
func (s *slot) serving() bool { return s.policy != nil && s.published }

func (s *slot) String() string {
	if s == nil {
		return "none"
	}
	return fmt.Sprintf("%s at .%d", s.id, s.address)
}

// verify opens one connection, and compares its source with the model's.
func (s *slot) verify(destination int) error {
	to, want := destinations[destination], s.policy.sources[destination]
	if want == own {
		want = s.container.V4()
		if destination >= len(destinations)/2 {
			want = s.container.V6()
		}
	}
	seen, err := s.container.SeenBy(to)
	if err == nil && seen != want {
		return fmt.Errorf("%s saw %s (%s) as %s, not %s; its settings: %s", to, s.id, s.container.V4(), seen, want, s.policy.settings)
	}
	return err
}
