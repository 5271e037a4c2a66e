package paths

import (
	"cmp"
	"fmt"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// need is what paths ask of the node as a whole.
type need struct {
	mask    egress.Mask
	port    uint16
	tunnels bool
}

// Check returns why the node cannot give a container the paths of a policy, or nil.
// It leaves nothing changed.
func (k *Keeper) Check(network string, s *egress.Settings, p *policy.Policy) error {
	l := k.Node.State.Paths
	for _, entry := range desired.Diverting(p) {
		n := need{mask: s.Mask, port: s.Port}
		var err error
		switch {
		case l.Reaches(s, entry) && l.Mask == s.Mask && l.Port == s.Port:
			continue
		case entry.Gateway != "":
			if n.tunnels, err = k.reach(s, entry.Gateway); err != nil {
				return refusal.Cannot("the gateway "+entry.Gateway, err.Error(), "add this node's address to that list")
			}
		}
		if len(l.Slots()) > 0 && l.Network != network && l.Network != revisions.NodeNetwork {
			err = disagreement(l, s, network)
		}
		if err := cmp.Or(err, k.vet(n)); err != nil {
			return err
		}
	}
	return nil
}

// reach lets a container start whatever the cluster says of a gateway now, since that may change at any time.
func (k *Keeper) reach(s *egress.Settings, gateway string) (needsTunnel bool, err error) {
	g := k.Node.Revisions.Cluster().WithNodes(s, k.Node.State.Paths).Gateway(gateway)
	if g.FromNodes {
		return true, nil
	}
	needsTunnel, err = g.Reach(k.stack())
	return needsTunnel || g.Selector != "", err
}

func disagreement(l *egress.Layout, s *egress.Settings, network string) error {
	if s.Port == l.Port && s.Mask == l.Mask {
		return nil
	}
	return refusal.Cannot(fmt.Sprintf("gatewayPort %d with gatewayMark %#x of network %s", s.Port, s.Mask, network),
		fmt.Sprintf("network %s has %d and %#x", l.Network, l.Port, l.Mask), "give all networks the same gatewayPort and gatewayMark")
}

func (k *Keeper) vet(n need) error {
	err, known := k.vetted[n]
	if !known {
		err = cmp.Or(k.checkOwner(), k.checkKernel(n))
		if k.vetted == nil {
			k.vetted = map[need]error{}
		}
		k.vetted[n] = err
	}
	return err
}

func (k *Keeper) checkOwner() error {
	owner, err := k.Kernel.Paths().Owner()
	if owner != "" && owner != k.owner() {
		return refusal.Cannot("an snat entry with a gateway or an interface", "a network whose dataDir is not "+k.Node.Records.Dir+" has gateways or such entries", "give all networks one dataDir")
	}
	return err
}

func (k *Keeper) checkKernel(n need) error {
	kernel, old := k.Kernel.Paths(), k.Node.State.Paths
	lack, err := kernel.Lacks(n.tunnels)
	if lack != "" {
		return refusal.Cannot("an snat entry with a gateway or an interface", "the kernel lacks "+lack, "use a kernel that has it, or take such entries out of this node's policy")
	}
	// A rule that came after ours does not take the mark from running containers.
	if err == nil && (len(old.Slots()) == 0 || old.Mask != n.mask) {
		var holder string
		if holder, err = kernel.MarkTaken(n.mask); holder != "" {
			return refusal.Cannot(fmt.Sprintf("gatewayMark %#x", n.mask), "it shares bits with "+holder, "choose other bits")
		}
	}
	if err == nil && n.tunnels {
		var holder string
		if holder, err = kernel.PortTaken(n.port); holder != "" {
			return refusal.Cannot(fmt.Sprintf("gatewayPort %d", n.port), holder+" has that UDP port", "set another gatewayPort, the same on every node")
		}
	}
	return err
}
