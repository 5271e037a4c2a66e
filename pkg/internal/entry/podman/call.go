package podman

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/tools/engines"
)

const setupVerb, teardownVerb = "setup", "teardown"

// command is netavark's command line: options, a verb and a network namespace.
type command struct {
	// verb is "" for a call that is not ours to handle.
	verb, namespace string
}

// parseCommand has an error for a setup or teardown in a form that we do not know.
func parseCommand(args []string) (command, error) {
	at := slices.IndexFunc(args, func(arg string) bool { return arg == setupVerb || arg == teardownVerb })
	if at < 0 || slices.Contains(args, "--rootless=true") {
		return command{}, nil
	}
	// update takes a network's name, which may be "setup".
	if slices.Contains(args[:at], "update") {
		return command{}, nil
	}
	c := command{verb: args[at], namespace: args[len(args)-1]}
	switch {
	case at != len(args)-2:
		return c, fmt.Errorf("%s is not followed by just a namespace", c.verb)
	case !slices.Contains(args, "--rootless=false"):
		return c, errors.New("the call does not say --rootless=false")
	}
	return c, nil
}

// input is what podman writes to netavark, as far as it matters here.
type input struct {
	ContainerID   string             `json:"container_id"`
	ContainerName string             `json:"container_name"`
	Networks      memberships        `json:"networks"`
	NetworkInfo   map[string]network `json:"network_info"`
}

// membership is a container's place in one network.
type membership struct {
	Name      string            `json:"name"`
	Interface string            `json:"interface_name"`
	Addresses []netip.Addr      `json:"static_ips"`
	Options   map[string]string `json:"options"`
}

// memberships is an object by name in podman 5, and a list in podman 6.
type memberships []membership

func (all *memberships) UnmarshalJSON(data []byte) error {
	if data[0] == '[' {
		return json.Unmarshal(data, (*[]membership)(all))
	}
	var byName map[string]membership
	if err := json.Unmarshal(data, &byName); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		m := byName[name]
		m.Name = name
		*all = append(*all, m)
	}
	return nil
}

type network struct {
	Driver   string            `json:"driver"`
	Internal bool              `json:"internal"`
	Labels   map[string]string `json:"labels"`
	Subnets  []subnet          `json:"subnets"`
	Routes   []route           `json:"routes"`
}

type subnet struct {
	Range netip.Prefix `json:"subnet"`
}

type route struct {
	Destination netip.Prefix `json:"destination"`
}

// isJoined is false where packets do not pass the node's NAT, or podman gives no address.
func (n network) isJoined() bool { return n.Driver == "bridge" && !n.Internal && len(n.Subnets) > 0 }

// call is a setup or teardown that we understand.
type call struct {
	attachments []engines.Attachment
	// ignored tells of a request on a network that we do not join.
	ignored error
}

func parseInput(stdin []byte, namespace string) (call, error) {
	var in input
	if err := json.Unmarshal(stdin, &in); err != nil {
		return call{}, err
	}
	return in.call(namespace)
}

func (in input) call(namespace string) (call, error) {
	if in.ContainerID == "" || in.Networks == nil {
		return call{}, errors.New("container_id or networks is missing")
	}
	var c call
	for _, m := range in.Networks {
		n := in.NetworkInfo[m.Name]
		if n.Driver == "" {
			return call{}, fmt.Errorf("network_info has no driver for the network %q", m.Name)
		}
		a := engines.Attachment{
			Engine: names.Podman, Network: m.Name, ContainerID: in.ContainerID, IfName: m.Interface,
			Name: in.ContainerName, Labels: m.Options, NetworkLabels: n.Labels,
		}
		if !n.isJoined() {
			c.ignored = cmp.Or(c.ignored, ignoredRequest(a))
			continue
		}
		if m.Name == "" || m.Interface == "" || len(m.Addresses) == 0 {
			return call{}, fmt.Errorf("the network %q lacks its name, interface_name or static_ips", m.Name)
		}
		a.Interface.Sandbox = namespace
		for _, addr := range m.Addresses {
			i := slices.IndexFunc(n.Subnets, func(s subnet) bool { return s.Range.Contains(addr) })
			if i < 0 || addr.Is4In6() {
				return call{}, fmt.Errorf("%s is in no subnet of the network %q", addr, m.Name)
			}
			a.Interface.Addresses = append(a.Interface.Addresses, netip.PrefixFrom(addr, n.Subnets[i].Range.Bits()))
		}
		for _, r := range n.Routes {
			if r.Destination.IsValid() {
				a.Interface.Routes = append(a.Interface.Routes, r.Destination)
			}
		}
		c.attachments = append(c.attachments, a)
	}
	return c, nil
}

func ignoredRequest(a engines.Attachment) error {
	if req, err := a.Request(); err == nil && req.Container.Request.IsZero() {
		return nil
	}
	return fmt.Errorf("the request of %q has no effect on the network %q, which is internal, is not a bridge, or has no subnet", a.Name, a.Network)
}
