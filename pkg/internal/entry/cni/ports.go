package cni

import (
	"encoding/json"
	"net/netip"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
)

// hostPorts reads the mappings as portmap does, and leaves judging them to it.
func hostPorts(stdin []byte) (ports []backend.HostPort) {
	var input struct {
		RuntimeConfig struct {
			PortMappings []struct {
				HostPort, ContainerPort uint16
				Protocol, HostIP        string
			}
		}
	}
	_ = json.Unmarshal(stdin, &input)
	for _, m := range input.RuntimeConfig.PortMappings {
		protocol, _ := config.ParseProtocol(m.Protocol)
		addr, _ := netip.ParseAddr(m.HostIP)
		ports = append(ports, backend.HostPort{Protocol: protocol, Addr: addr.Unmap(), Port: m.HostPort, ContainerPort: m.ContainerPort})
	}
	return ports
}
