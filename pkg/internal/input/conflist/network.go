package conflist

import (
	"encoding/json"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/input/hostlocal"
)

// Network is what a list says of how its containers are joined to the node.
type Network struct {
	Name, Path string
	// Main is the type of the plugin that gives a container its address, or "".
	Main string
	// Store is "" unless the addresses come from host-local.
	Store hostlocal.Store
	// Subnets and Routes are those that an ADD's result would hold, as far as files tell.
	Subnets, Routes []netip.Prefix
	// Unread is a file that would tell more of them, as flanneld's before it has run, or "".
	Unread string
	// Veths is set if the main plugin is known to give each container a veth.
	Veths bool
	// Bridge is the device that the veths join, or "".
	Bridge   string
	HasEntry bool
	// EndsWithEntry is set if no plugin comes after ours, but for those that leave the veth alone.
	EndsWithEntry bool
}

// Configured returns a network for each readable list in the runtimes' usual
// folders, and for each inline delegate of one. A name may repeat.
func Configured() []Network { return UsualLayout().Networks() }

// Networks is Configured for any layout.
func (l Layout) Networks() (networks []Network) {
	for _, file := range l.Files() {
		networks = append(networks, file.Network())
	}
	return networks
}

// Network also reads flanneld's file, if the list has flannel.
func (l List) Network() Network {
	main := l.Main()
	var ipam hostlocal.IPAM
	if main.Type() == flannelType {
		ipam.Type = hostlocal.Type // flannel fills in what its section leaves out
	}
	_ = json.Unmarshal([]byte(main.setting("ipam").Raw), &ipam) // judging it is the IPAM's job
	flannel := readFlannelEnv(main)
	return Network{
		Name:          l.Name(),
		Path:          l.Path,
		Main:          main.Type(),
		Store:         ipam.Store(l.Name()),
		Subnets:       append(flannel.subnets, ipam.Subnets()...),
		Routes:        append(flannel.cluster, ipam.Routes()...),
		Unread:        flannel.unread,
		Veths:         main.usesVeths(),
		Bridge:        main.bridge(),
		HasEntry:      l.Entry().Exists(),
		EndsWithEntry: l.endsWithEntry(),
	}
}

func (l List) endsWithEntry() bool {
	for _, p := range slices.Backward(l.Plugins()) {
		if !slices.Contains([]string{"portmap", "firewall", "tuning"}, p.Type()) {
			return l.Entry().Exists() && p.Type() == l.Entry().Type()
		}
	}
	return false
}
