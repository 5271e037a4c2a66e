package names

import "strings"

// Engine is a container engine that has no CNI.
type Engine string

// The engines.
const (
	Docker Engine = "docker"
	Podman Engine = "podman"
)

// Network returns our name for one of the engine's networks. No CNI network's
// has a slash, so Docker's "bridge" and nerdctl's stay apart.
func (e Engine) Network(name string) string { return string(e) + "/" + name }

// DefaultNetwork returns our name for the network that the engine always has.
func (e Engine) DefaultNetwork() string {
	if e == Docker {
		return e.Network("bridge")
	}
	return e.Network("podman")
}

// Owns reports whether a network is one of the engine's.
func (e Engine) Owns(network string) bool { return strings.HasPrefix(network, e.Network("")) }

// SplitNetwork returns a network's engine, which is "" under CNI, and the name that its runtime knows.
func SplitNetwork(network string) (Engine, string) {
	if engine, name, found := strings.Cut(network, "/"); found {
		return Engine(engine), name
	}
	return "", network
}

// NetworkFits reports whether query names a network, with its engine or without.
func NetworkFits(query, network string) bool {
	_, name := SplitNetwork(network)
	return query == network || query == name
}
