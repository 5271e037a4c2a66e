package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"ip-masq/integration/lab"
)

const (
	sshServer   = "198.51.100.7:22"
	fleetPolicy = `gateways:
  - name: fixed
    from: [10.1.0.0/16]
    nodes: [{address: 10.2.1.2, to: 203.0.113.1}, {address: 10.2.2.2, to: 203.0.113.2}]
snat: [{gateway: fixed, protocol: tcp, ports: [22]}]
`
)

// showFailOver says so, and succeeds, where the kernel lacks what gateways need.
func showFailOver() (err error) {
	fleet, err := lab.NewFleet(22, lab.Port)
	if errors.Is(err, lab.ErrNotInstalled) {
		fmt.Printf("\nA gateway's fail-over is not shown: %v.\n", err)
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, fleet.Close()) }()
	fmt.Printf("\nNow three nodes behind a router, each with this policy file:\n\n%s\n", fleetPolicy)

	nodes := map[string]*lab.Node{}
	for _, addresses := range [][]string{{"10.2.1.2", "203.0.113.1"}, {"10.2.2.2", "203.0.113.2"}, {"10.1.1.2"}} {
		node, err := fleet.AddNode(addresses[0], addresses[1:]...)
		if err != nil {
			return err
		}
		nodes[addresses[len(addresses)-1]] = node
		if err = node.WriteFile(lab.PolicyDir+"/fleet.yaml", fleetPolicy); err == nil {
			err = node.Tool("sync").Err()
		}
		if err != nil && strings.Contains(err.Error(), "cannot work on this node") {
			fmt.Printf("A gateway's fail-over is not shown: %v\nIf that is for want of root, run sudo bin/demo.\n", err)
			return nil
		}
		if err != nil {
			return err
		}
	}
	job, err := nodes["10.1.1.2"].RunContainer("job", lab.NewNetwork("jobs", lab.Bridge("cni0", "10.244.1.0/24"), lab.Config{"type": "ip-masq"}))
	if err != nil {
		return fmt.Errorf("ADD: %w", err)
	}
	first, sshErr := job.SeenBy(sshServer)
	direct, err := job.SeenBy("198.51.100.7")
	if err := errors.Join(sshErr, err); err != nil || nodes[first] == nil || first == direct {
		return errors.Join(err, fmt.Errorf("SSH was seen as %q, and the rest as %q", first, direct))
	}
	fmt.Printf("A container on 10.1.1.2 is seen as %s on port 22, and as %s on others.\n", first, direct)

	if err := nodes[first].IP("link set " + lab.Uplink + " down"); err != nil {
		return err
	}
	fmt.Printf("The node with %s loses its link.\n", first)
	for start := time.Now(); time.Since(start) < 20*time.Second; {
		if seen, err := job.SeenAs(lab.Flow{To: sshServer, Timeout: 100 * time.Millisecond}); err == nil && nodes[seen] != nil && seen != direct {
			fmt.Printf("After %.1f s port 22 is seen as %s. No daemon is running.\n", time.Since(start).Seconds(), seen)
			return nil
		}
	}
	return errors.New("the other gateway did not take over")
}
