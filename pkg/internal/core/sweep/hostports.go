package sweep

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// portCompleter is a backend.Others in which portmap can take a returning ID's
// old rule for its new one, and so add none.
type portCompleter interface {
	MayLackPorts(backend.RuleSet) bool
	CompletePorts(chain string, to netip.Addr, ports []backend.HostPort) error
	RemoveForwards([]backend.Claim) error
}

// completePorts gives an ADD's host ports the rules that portmap has skipped. It
// comes before any removal, while the old rules still show portmap's settings.
func completePorts(kernel backend.Kernel, r *records.Record, request Request) error {
	// portmap forwards to the first address of each family.
	addrs := r.Addrs()
	first := slices.IndexFunc(addrs, netip.Addr.Is6)
	if first < 0 || len(request.Adding.Ports) == 0 || request.OnlyOurs {
		return nil
	}
	completer, canLack := kernel.Others().(portCompleter)
	if !canLack {
		return nil
	}
	return completer.CompletePorts(r.PortmapChain(), addrs[first], request.Adding.Ports)
}

// removeClaims leaves the chain of an ID that is between portmap's ADD and ours,
// less its dead forwards, so that its own ADD can complete it.
func (g *gathering) removeClaims(claims []backend.Claim, f facts) error {
	completer, canLack := g.others.(portCompleter)
	if !canLack {
		return g.others.Remove(claims)
	}
	var whole, forwards []backend.Claim
	for _, c := range claims {
		if c.Plugin == backend.Portmap && completer.MayLackPorts(c.RuleSet) && f.isReturning(c) {
			forwards = append(forwards, c)
		} else {
			whole = append(whole, c)
		}
	}
	return errors.Join(g.others.Remove(whole), completer.RemoveForwards(forwards))
}

// isReturning reports whether the claim's ID has the lease of another address
// that is in use, and no live record yet.
func (f facts) isReturning(c backend.Claim) bool {
	if c.Owner.ContainerID == "" || len(f.homesOf(c)) > 0 {
		return false
	}
	for _, n := range f.Networks {
		for _, leases := range n.Stores {
			for addr, lease := range leases {
				mayBeHeld := len(f.holders[addr]) > 0 || f.Census.Fault != nil
				if n.mayOwn(c) && lease.ContainerID == c.Owner.ContainerID && addr.Is6() && addr != c.Addr && mayBeHeld {
					return true
				}
			}
		}
	}
	return false
}
