package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const netnsDir = "/run/netns"

// Container is a network namespace in a node, and what a runtime tells the
// plugins about one of its interfaces.
type Container struct {
	*Host
	ID, IfName string
	// NetNS is the namespace's path inside the node.
	NetNS string
	// Args becomes CNI_ARGS.
	Args [][2]string
	// Capabilities becomes the runtimeConfig of plugins that declare them.
	Capabilities Config
	// Result is what the last Add returned.
	Result *types100.Result

	node *Node
}

// NewContainer makes a container that is on no network yet.
func (n *Node) NewContainer(id string) (*Container, error) {
	c := &Container{ID: id, IfName: "eth0", Args: [][2]string{{"IgnoreUnknown", "1"}}, Capabilities: Config{}, node: n}
	var err error
	c.Host, err = newHost(id, func() error {
		if err := enterMounts(n.mounts); err != nil {
			return err
		}
		file, err := os.CreateTemp(netnsDir, "container-")
		if err != nil {
			return err
		}
		c.NetNS = file.Name()
		return errors.Join(file.Close(), mount("/proc/thread-self/ns/net", c.NetNS, "", unix.MS_BIND))
	})
	if err != nil {
		return nil, err
	}
	c.outside = n.Outside
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.containers = append(n.containers, c.Host)
	return c, nil
}

// RunContainer makes a container and adds it to a network.
func (n *Node) RunContainer(id string, network Network) (*Container, error) {
	c, err := n.NewContainer(id)
	if err != nil {
		return nil, err
	}
	return c, c.Add(network)
}

// Interface returns the same container with another interface name.
func (c *Container) Interface(name string) *Container {
	other := *c
	other.IfName, other.Result, other.Args = name, nil, slices.Clone(c.Args)
	return &other
}

// Pin asks a Bridge or PTP for these addresses.
func (c *Container) Pin(addresses ...string) *Container {
	c.Capabilities["ips"] = addresses
	return c
}

// Arg adds a pair to CNI_ARGS.
func (c *Container) Arg(key, value string) *Container {
	c.Args = append(c.Args, [2]string{key, value})
	return c
}

// Publish asks portmap to send a port of the node to the container's Port.
func (c *Container) Publish(protocol string, hostPort int) *Container {
	mappings, _ := c.Capabilities["portMappings"].([]Config)
	c.Capabilities["portMappings"] = append(mappings, Config{"hostPort": hostPort, "containerPort": Port, "protocol": protocol})
	return c
}

// Add runs ADD on each plugin of the network, through libcni.
func (c *Container) Add(network Network) error {
	return c.withLibcni(network, func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList, rt *libcni.RuntimeConf) error {
		result, err := cni.AddNetworkList(context.Background(), list, rt)
		if err != nil {
			return err
		}
		c.Result, err = types100.GetResult(result)
		return err
	})
}

// Check runs CHECK on each plugin of the network.
func (c *Container) Check(network Network) error {
	return c.withLibcni(network, func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList, rt *libcni.RuntimeConf) error {
		return cni.CheckNetworkList(context.Background(), list, rt)
	})
}

// Del runs DEL on each plugin of the network. The namespace stays.
func (c *Container) Del(network Network) error {
	return c.withLibcni(network, func(cni *libcni.CNIConfig, list *libcni.NetworkConfigList, rt *libcni.RuntimeConf) error {
		return cni.DelNetworkList(context.Background(), list, rt)
	})
}

func (c *Container) withLibcni(network Network, f func(*libcni.CNIConfig, *libcni.NetworkConfigList, *libcni.RuntimeConf) error) error {
	list, err := libcni.NetworkConfFromBytes([]byte(network.JSON()))
	if err != nil {
		return err
	}
	rt := &libcni.RuntimeConf{ContainerID: c.ID, NetNS: c.NetNS, IfName: c.IfName, Args: c.Args, CapabilityArgs: c.Capabilities}
	cni := libcni.NewCNIConfig(c.node.CNIPath, &execWithEnv{env: c.node.pathVariable()})
	return c.node.Do(func() error { return f(cni, list, rt) })
}

// execWithEnv runs plugins as libcni does, with some variables overruled.
type execWithEnv struct {
	invoke.RawExec
	version.PluginDecoder
	env []string
}

func (e *execWithEnv) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) ([]byte, error) {
	return e.RawExec.ExecPlugin(ctx, path, stdin, slices.Concat(env, e.env))
}

// V4 returns the first IPv4 address of the last Add, or "".
func (c *Container) V4() string { return c.firstAddress(netip.Addr.Is4) }

// V6 returns the first IPv6 address of the last Add, or "".
func (c *Container) V6() string { return c.firstAddress(netip.Addr.Is6) }

func (c *Container) firstAddress(inFamily func(netip.Addr) bool) string {
	for _, ip := range c.Result.IPs {
		if address, _ := netip.AddrFromSlice(ip.Address.IP); inFamily(address.Unmap()) {
			return address.Unmap().String()
		}
	}
	return ""
}

// RemoveNetNSPath removes the namespace's path. The container lives on.
func (c *Container) RemoveNetNSPath() error {
	return c.node.Do(func() error {
		if err := unix.Unmount(c.NetNS, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmounting %s: %w", c.NetNS, err)
		}
		return os.Remove(c.NetNS)
	})
}

// HideAddresses takes the container's addresses off its link, as a VM's or
// gVisor's runtime does. show puts them back, with their routes.
func (c *Container) HideAddresses() (show func() error, err error) {
	var link netlink.Link
	var addresses []netlink.Addr
	var routes []netlink.Route
	err = c.Do(func() (err error) {
		if link, err = netlink.LinkByName(c.IfName); err != nil {
			return err
		}
		if routes, err = netlink.RouteList(link, netlink.FAMILY_ALL); err != nil {
			return err
		}
		addresses, err = netlink.AddrList(link, netlink.FAMILY_ALL)
		addresses = slices.DeleteFunc(addresses, func(a netlink.Addr) bool { return !a.IP.IsGlobalUnicast() })
		for _, address := range addresses {
			err = errors.Join(err, netlink.AddrDel(link, &address))
		}
		return err
	})
	// A route through a gateway needs the route to that gateway first.
	slices.SortStableFunc(routes, func(a, b netlink.Route) int { return len(a.Gw) - len(b.Gw) })
	show = func() error {
		return c.Do(func() (err error) {
			for _, address := range addresses {
				// A route cannot have an address as its source while that is tentative.
				address.Flags = unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD
				err = errors.Join(err, netlink.AddrAdd(link, &address))
			}
			for _, route := range routes {
				// A new veth's routes have this for a moment, and the kernel refuses it back.
				route.Flags &^= unix.RTNH_F_LINKDOWN
				err = errors.Join(err, netlink.RouteReplace(&route))
			}
			return err
		})
	}
	return show, err
}

// Kill ends the container without a DEL: its namespace and links are gone,
// while its lease and rules stay.
func (c *Container) Kill() error {
	// The kernel would remove the links too, but some time later.
	err := c.Do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			if link.Type() == "veth" {
				err = errors.Join(err, netlink.LinkDel(link))
			}
		}
		return err
	})
	return errors.Join(err, c.RemoveNetNSPath(), c.close())
}
