package sweep

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const defaultLeaseRoot = "/var/lib/cni/networks"

// usualStores lists where host-local keeps a network: by default, and for Nomad.
func usualStores(network string) []string {
	return []string{filepath.Join(defaultLeaseRoot, network), filepath.Join("/var/run/cni", network)}
}

// IPAM is the part of a plugin's configuration that names its lease store.
type IPAM struct {
	Type    string `json:"type"`
	DataDir string `json:"dataDir"`
	Subnet  string `json:"subnet"`
	Ranges  [][]struct {
		Subnet string `json:"subnet"`
	} `json:"ranges"`
}

// Store returns the folder of the network's leases, or "" for another IPAM.
func (i IPAM) Store(network string) string {
	if i.Type != "host-local" {
		return ""
	}
	return filepath.Join(cmp.Or(i.DataDir, defaultLeaseRoot), network)
}

// Subnets returns the subnets that the section gives out.
func (i IPAM) Subnets() []netip.Prefix {
	var subnets []netip.Prefix
	add := func(text string) {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			subnets = append(subnets, prefix.Masked())
		}
	}
	add(i.Subnet)
	for _, r := range slices.Concat(i.Ranges...) {
		add(r.Subnet)
	}
	return subnets
}

// Configured returns the ipam section of each network in the runtimes' usual
// folders. A name that two files use with different stores gets an empty one.
func Configured() map[string]IPAM {
	type plugin struct {
		IPAM IPAM `json:"ipam"`
	}
	networks := map[string]IPAM{}
	for _, dir := range []string{"/etc/cni/net.d", "/opt/cni/config", "/var/lib/rancher/k3s/agent/etc/cni/net.d"} {
		files, _ := os.ReadDir(dir)
		for _, file := range files {
			if !slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(file.Name())) {
				continue
			}
			var list struct {
				plugin
				Name    string   `json:"name"`
				Plugins []plugin `json:"plugins"`
			}
			data, _ := os.ReadFile(filepath.Join(dir, file.Name()))
			if json.Unmarshal(data, &list) != nil || list.Name == "" || strings.Contains(list.Name, "/") {
				continue
			}
			for _, p := range append(list.Plugins, list.plugin) {
				if other, seen := networks[list.Name]; p.IPAM.Type == "" {
					continue
				} else if seen && other.Store(list.Name) != p.IPAM.Store(list.Name) {
					p.IPAM = IPAM{}
				}
				networks[list.Name] = p.IPAM
			}
		}
	}
	return networks
}

// LocateByLease returns the store that holds a container's lease, or "".
func LocateByLease(network, containerID string, addrs []netip.Addr, hints ...string) string {
	holds := func(dir string) bool {
		return dir != "" && slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
			lease, err := readLease(dir, addr)
			return err == nil && lease.ContainerID == containerID
		})
	}
	for _, dir := range append(hints, usualStores(network)...) {
		if holds(dir) {
			return dir
		}
	}
	if dir := Configured()[network].Store(network); holds(dir) {
		return dir
	}
	return ""
}

// LocateByAddress serves when no container is being added and no conflist is
// found. It returns the one usual store that shows it gave out one of the
// network's addresses: by a lease, or as the last that it reserved.
func LocateByAddress(network string, addrs []netip.Addr) string {
	if strings.Contains(network, "/") || strings.HasPrefix(network, ".") {
		return ""
	}
	stores := slices.DeleteFunc(usualStores(network), func(dir string) bool {
		files, _ := os.ReadDir(dir)
		return !slices.ContainsFunc(files, func(file os.DirEntry) bool {
			text := file.Name()
			if strings.HasPrefix(text, "last_reserved_ip") {
				data, _ := os.ReadFile(filepath.Join(dir, text))
				text = strings.TrimSpace(string(data))
			}
			addr, err := netip.ParseAddr(text)
			return err == nil && slices.Contains(addrs, addr)
		})
	})
	if len(stores) != 1 {
		return ""
	}
	return stores[0]
}
