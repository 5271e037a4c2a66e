package adopt

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/conflist"
)

// leaseHolders returns the containers that hold a lease, dead ones too, each
// with the result that its ADD must have had.
func leaseHolders(network conflist.Network) ([]Container, error) {
	leases, err := network.Store.Leases()
	var containers []Container
	for _, addr := range slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare) {
		lease := leases[addr]
		subnet := slices.IndexFunc(network.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
		if subnet < 0 || lease.ContainerID == "" {
			continue
		}
		holder := names.Attachment{Network: network.Name, ContainerID: lease.ContainerID, IfName: cmp.Or(lease.IfName, "eth0")}
		i := slices.IndexFunc(containers, func(other Container) bool { return other.Attachment == holder })
		if i < 0 {
			i = len(containers)
			containers = append(containers, Container{Attachment: holder, result: resultWith(network.Routes)})
		}
		address := net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(network.Subnets[subnet].Bits(), addr.BitLen())}
		containers[i].result.IPs = append(containers[i].result.IPs, &types100.IPConfig{Address: address})
	}
	return containers, err
}

func resultWith(routes []netip.Prefix) *types100.Result {
	result := &types100.Result{CNIVersion: types100.ImplementedSpecVersion}
	for _, route := range routes {
		result.Routes = append(result.Routes, &types.Route{Dst: *netipx.PrefixIPNet(route)})
	}
	return result
}
