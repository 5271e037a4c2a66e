package inventory

import (
	"cmp"
	"net/netip"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

// ExitState says whether a gateway's node takes connections now.
type ExitState string

// The states: the first two as a sender sees another node, the others as a gateway sees itself.
const (
	Up       ExitState = "up"
	Silent   ExitState = "silent"
	Serving  ExitState = "serving"
	Withheld ExitState = "withheld"
	// Standby is for a node that is ready to serve a floating address, and does not hold it.
	Standby ExitState = "standby"
)

// Exit is one family of a tunnel.
type Exit struct {
	egress.Tunnel
	Family plan.Family
	State  ExitState
}

// To returns the fixed address, which is zero if the node masquerades.
func (e Exit) To() netip.Addr {
	to, _ := e.Node.Source(e.Family)
	return to
}

// Exits asks the kernel about each of the node's tunnels.
func (s *Snapshot) Exits() (exits []Exit, err error) {
	l := s.State.Paths
	if l == nil {
		return nil, nil
	}
	kernel := s.host.OpenKernel(backend.Access{Probes: &s.State.Probes, ReadOnly: true})
	defer kernel.Close()
	for _, t := range l.Tunnels {
		if l.IsTwin(t) && links.IsLocal(t.Node.Address) {
			continue // the holder sends nothing by it
		}
		for _, f := range plan.Families() {
			if l.Carries(t, f) {
				state, unread := stateOf(kernel.Paths(), t, f)
				exits, err = append(exits, Exit{t, f, state}), cmp.Or(err, unread)
			}
		}
	}
	return exits, err
}

func stateOf(kernel backend.Paths, t egress.Tunnel, f plan.Family) (ExitState, error) {
	if t.IsServed() {
		withheld, err := kernel.IsWithheld(t, f)
		if withheld {
			return Withheld, err
		}
		if t.Floats && !links.IsLocal(t.Local) {
			return Standby, err
		}
		return Serving, err
	}
	answers, err := kernel.Answers(t, f)
	if answers {
		return Up, err
	}
	return Silent, err
}
