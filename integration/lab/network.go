package lab

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Config is a JSON object: one plugin's entry in a conflist.
type Config map[string]any

// With returns a copy of c with the keys of a JSON object added. It panics on
// bad JSON, which is a mistake in the calling code.
func (c Config) With(object string) Config {
	var added Config
	if err := json.Unmarshal([]byte(object), &added); err != nil {
		panic(fmt.Sprintf("lab: %v in %s", err, object))
	}
	merged := maps.Clone(c)
	maps.Copy(merged, added)
	return merged
}

// Bridge returns the bridge plugin as a gateway, with one address from each
// subnet for every container. The first container gets .2 and ::2.
func Bridge(device string, subnets ...string) Config {
	return Config{
		"type": "bridge", "bridge": device, "isGateway": true, "hairpinMode": true,
		"ipam": HostLocal(subnets...), "capabilities": Config{"ips": true},
	}
}

// PTP is like Bridge, for the ptp plugin.
func PTP(subnets ...string) Config {
	return Config{"type": "ptp", "ipam": HostLocal(subnets...), "capabilities": Config{"ips": true}}
}

// Portmap returns the portmap plugin, which serves Container.Publish.
func Portmap() Config {
	return Config{"type": "portmap", "capabilities": Config{"portMappings": true}}
}

// HostLocal returns an ipam section with a default route for each family.
func HostLocal(subnets ...string) Config {
	var ranges [][]Config
	var routes []Config
	for _, subnet := range subnets {
		ranges = append(ranges, []Config{{"subnet": subnet}})
		all := "0.0.0.0/0"
		if strings.Contains(subnet, ":") {
			all = "::/0"
		}
		if !slices.ContainsFunc(routes, func(route Config) bool { return route["dst"] == all }) {
			routes = append(routes, Config{"dst": all})
		}
	}
	return Config{"type": "host-local", "ranges": ranges, "routes": routes}
}

// Network is a conflist.
type Network struct {
	Version string   `json:"cniVersion"`
	Name    string   `json:"name"`
	Plugins []Config `json:"plugins"`
}

// NewNetwork returns a conflist of version 1.1.0.
func NewNetwork(name string, plugins ...Config) Network {
	return Network{Version: "1.1.0", Name: name, Plugins: plugins}
}

// ParseNetwork reads a conflist.
func ParseNetwork(conflist []byte) (Network, error) {
	var network Network
	err := json.Unmarshal(conflist, &network)
	return network, err
}

// Without returns the network less its plugins of one type.
func (n Network) Without(pluginType string) Network {
	n.Plugins = slices.DeleteFunc(slices.Clone(n.Plugins), func(c Config) bool { return c["type"] == pluginType })
	return n
}

// Input returns what a runtime sends to the network's plugin of one type,
// before prevResult and runtimeConfig are added.
func (n Network) Input(pluginType string) Config {
	input := Config{"cniVersion": n.Version, "name": n.Name}
	for _, plugin := range n.Plugins {
		if plugin["type"] == pluginType {
			maps.Copy(input, plugin)
		}
	}
	return input
}

// JSON returns the conflist's text.
func (n Network) JSON() string { return mustJSON(n) }

// JSON returns the object's text.
func (c Config) JSON() string { return mustJSON(c) }

func mustJSON(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}
