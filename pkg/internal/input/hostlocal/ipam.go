// Package hostlocal reads what the host-local IPAM plugin is told, and the leases that it keeps.
package hostlocal

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/utils"
)

const (
	// Type is the plugin's name in an ipam section.
	Type = "host-local"

	defaultDataDir = "/var/lib/cni/networks"
	nomadDataDir   = "/var/run/cni"
)

// IPAM is the ipam section of a plugin's configuration.
type IPAM struct {
	Type    string `json:"type"`
	DataDir string `json:"dataDir"`
	Subnet  string `json:"subnet"`
	Ranges  [][]struct {
		Subnet string `json:"subnet"`
	} `json:"ranges"`
	RouteList []struct {
		Dst string `json:"dst"`
	} `json:"routes"`
}

// Store returns the folder of the network's leases, or "" for another IPAM.
func (i IPAM) Store(network string) Store {
	if i.Type != Type || utils.ValidateNetworkName(network) != nil {
		return ""
	}
	return Store(filepath.Join(cmp.Or(i.DataDir, defaultDataDir), network))
}

// UsualStores lists where a network's leases are kept by default, and by Nomad.
// A name that no runtime would accept has none.
func UsualStores(network string) []Store {
	if utils.ValidateNetworkName(network) != nil {
		return nil
	}
	return []Store{Store(filepath.Join(defaultDataDir, network)), Store(filepath.Join(nomadDataDir, network))}
}

// Subnets returns the subnets that the section gives out.
func (i IPAM) Subnets() []netip.Prefix {
	subnets := AppendPrefixes(nil, i.Subnet)
	for _, r := range slices.Concat(i.Ranges...) {
		subnets = AppendPrefixes(subnets, r.Subnet)
	}
	return subnets
}

// Routes returns the destinations of the routes that containers get.
func (i IPAM) Routes() (routes []netip.Prefix) {
	for _, route := range i.RouteList {
		routes = AppendPrefixes(routes, route.Dst)
	}
	return routes
}

// AppendPrefixes skips what is no range: judging it is another plugin's job.
func AppendPrefixes(prefixes []netip.Prefix, texts ...string) []netip.Prefix {
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}
