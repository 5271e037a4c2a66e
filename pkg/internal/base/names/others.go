package names

import "github.com/containernetworking/plugins/pkg/utils"

// BridgeChain returns the iptables chain that bridge's and ptp's ipMasq make
// for a container. The interface has no part in its name.
func (a Attachment) BridgeChain() string { return utils.FormatChainName(a.Network, a.ContainerID) }

// PortmapChain is BridgeChain for portmap.
func (a Attachment) PortmapChain() string {
	return utils.MustFormatChainNameWithPrefix(a.Network, a.ContainerID, "DN-")
}
