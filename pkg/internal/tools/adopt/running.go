package adopt

import (
	"encoding/json"
	"net/netip"
	"slices"
	"time"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/links"
)

// Container is an attachment that the runtime or the IPAM knows of.
type Container struct {
	names.Attachment
	result *types100.Result

	// The rest is known only from libcni's cache.
	cniArgs        string
	capabilityArgs map[string]json.RawMessage
	// StartedWith is the text of the conflist of its ADD.
	StartedWith string
	started     time.Time
}

// ContainerOf returns the container of an ADD that no CNI runtime made.
func ContainerOf(req node.Request) Container {
	result := &types100.Result{Interfaces: []*types100.Interface{{Name: req.IfName, Sandbox: req.Interface.Sandbox}}}
	for _, own := range req.Interface.Addresses {
		result.IPs = append(result.IPs, &types100.IPConfig{Address: *netipx.AddrIPNet(own.Addr())})
	}
	return Container{Attachment: req.Attachment, result: result}
}

func (c Container) addresses() (addresses []netip.Addr) {
	for _, ip := range c.result.IPs {
		if addr, ok := netipx.FromStdIP(ip.Address.IP); ok && !addr.IsLoopback() {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

func (c Container) hostLinks() (hostSide []string) {
	for _, link := range c.result.Interfaces {
		// kindnet and others name the container's own interface with no sandbox.
		if link.Sandbox == "" && link.Name != c.IfName {
			hostSide = append(hostSide, link.Name)
		}
	}
	return hostSide
}

func (c Container) lostLink() bool {
	return slices.ContainsFunc(c.hostLinks(), func(name string) bool { return links.Find(name) == links.Link{} })
}

// StillRunning returns the candidates whose host-side links exist or, where
// none is known, whose address a namespace holds or answers for. Earlier
// candidates overrule later ones with the same name or address.
func StillRunning(candidates []Container) []Container {
	return stillRunning(links.Kernel{}.Census(), candidates)
}

func stillRunning(census links.Census, candidates []Container) []Container {
	candidates = distinct(slices.DeleteFunc(slices.Clone(candidates), Container.lostLink))
	isShown := func(c Container) bool {
		return len(c.hostLinks()) > 0 || slices.ContainsFunc(c.addresses(), func(addr netip.Addr) bool { return len(census.Holders[addr]) > 0 })
	}
	var doubtful []netip.Addr
	for _, c := range candidates {
		if !isShown(c) {
			doubtful = append(doubtful, c.addresses()...)
		}
	}
	answers := links.Kernel{}.Answering(doubtful)
	return slices.DeleteFunc(candidates, func(c Container) bool {
		return !isShown(c) && !slices.ContainsFunc(c.addresses(), func(addr netip.Addr) bool { return answers[addr] })
	})
}

func distinct(candidates []Container) (kept []Container) {
	named, taken := map[names.Attachment]bool{}, map[netip.Addr]bool{}
	for _, c := range candidates {
		addresses := c.addresses()
		if len(addresses) == 0 || named[c.Attachment] || slices.ContainsFunc(addresses, func(addr netip.Addr) bool { return taken[addr] }) {
			continue
		}
		named[c.Attachment] = true
		for _, addr := range addresses {
			taken[addr] = true
		}
		kept = append(kept, c)
	}
	return kept
}
