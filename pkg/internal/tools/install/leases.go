package install

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/sweep"
)

// hostLocal is how host-local hands out one network's addresses.
type hostLocal struct {
	dir             string
	subnets, routes []netip.Prefix
}

func hostLocalOf(c conflist) hostLocal {
	section, flannel := setting(c.mainPlugin(), "ipam"), readFlannelEnv(c.mainPlugin())
	// flannel has no section, or a partial one, and fills in host-local.
	ipam := sweep.IPAM{Type: "host-local"}
	_ = json.Unmarshal([]byte(section.Raw), &ipam)
	store := hostLocal{dir: ipam.Store(c.name()), subnets: append(flannel.subnets, ipam.Subnets()...), routes: flannel.cluster}
	for _, route := range setting(section, "routes").Array() {
		store.routes = appendPrefixes(store.routes, setting(route, "dst").Str)
	}
	return store
}

// readLeases returns the containers that hold a lease, dead ones too, each
// with the result that its ADD must have had.
func readLeases(c conflist) ([]container, error) {
	store := hostLocalOf(c)
	files, err := os.ReadDir(store.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var containers []container
	for _, file := range files {
		address, ok := store.inSubnet(file.Name())
		if !ok {
			continue
		}
		text, _ := os.ReadFile(filepath.Join(store.dir, file.Name())) // it may just have been released
		// Old leases name no interface.
		fields := append(strings.Fields(string(text)), "eth0")
		if len(fields) < 2 {
			continue
		}
		holder := names.Attachment{Network: c.name(), ContainerID: fields[0], IfName: fields[1]}
		i := slices.IndexFunc(containers, func(other container) bool { return other.Attachment == holder })
		if i < 0 {
			i, containers = len(containers), append(containers, container{Attachment: holder, result: store.emptyResult()})
		}
		containers[i].result.IPs = append(containers[i].result.IPs, &types100.IPConfig{Address: address})
	}
	return containers, err
}

// inSubnet returns the address that a lease file's name spells, with its subnet's mask.
func (s hostLocal) inSubnet(fileName string) (net.IPNet, bool) {
	addr, err := netip.ParseAddr(fileName)
	i := slices.IndexFunc(s.subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
	if err != nil || i < 0 {
		return net.IPNet{}, false
	}
	return net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(s.subnets[i].Bits(), addr.BitLen())}, true
}

func (s hostLocal) emptyResult() *types100.Result {
	result := &types100.Result{CNIVersion: types100.ImplementedSpecVersion}
	for _, route := range s.routes {
		result.Routes = append(result.Routes, &types.Route{Dst: *netipx.PrefixIPNet(route)})
	}
	return result
}
