package main

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"

	"ip-masq/integration/lab"
)

const bridgeName = "cni0"

// network returns the conflist less portmap, which is called by itself.
func (w *world) network(p *policy) lab.Network {
	ours := w.backend.Plugin(p.settings)
	ours["capabilities"] = lab.Portmap()["capabilities"]
	return lab.NewNetwork("pods", lab.Bridge(bridgeName, "10.244.1.0/24", "fd00:244:1::/64"), ours)
}

// addressPair returns the two addresses that end in a number.
func addressPair(address int) []string {
	return []string{fmt.Sprint("10.244.1.", address), fmt.Sprint("fd00:244:1::", address)}
}

// start runs a container and bridge's part of its ADD.
func (w *world) start(s *slot, address int, port hostPort) (err error) {
	if s.container, err = w.node.NewContainer(s.id); err != nil {
		return err
	}
	s.address, s.port, s.published = address, port, false
	if port != noPort {
		s.container.Publish(port.protocol(), int(port))
	}
	if err := s.container.Pin(addressPair(address)...).Add(w.network(policies[0]).Without("ip-masq")); err != nil {
		return err
	}
	// The node would go on sending to the last holder's MAC address.
	return w.node.Host.Do(func() error {
		bridge, err := netlink.LinkByName(bridgeName)
		if err != nil {
			return err
		}
		for _, ip := range addressPair(address) {
			_ = netlink.NeighDel(&netlink.Neigh{LinkIndex: bridge.Attrs().Index, IP: net.ParseIP(ip)}) // there may be none
		}
		return nil
	})
}

// ourAdd returns the call that gives a container a policy.
func (w *world) ourAdd(s *slot, p *policy) lab.Call {
	call := s.container.Call("ADD", w.network(p))
	if s.port != noPort {
		call.Input["runtimeConfig"] = lab.Config{"portMappings": s.container.Capabilities["portMappings"]}
	}
	return call
}

// releaseLeases does host-local's part of a DEL, without the two processes.
func (w *world) releaseLeases(address int) error {
	return w.node.Do(func() (err error) {
		for _, ip := range addressPair(address) {
			err = errors.Join(err, os.Remove("/var/lib/cni/networks/pods/"+ip))
		}
		return err
	})
}
