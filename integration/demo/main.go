// Demo shows ip-masq at work in a throwaway node: it starts a container with
// the real bridge plugin, and prints the source that several listeners saw.
package main

import (
	"errors"
	"fmt"
	"os"
	"text/tabwriter"

	"ip-masq/integration/lab"
)

const entry = `{
  "type": "ip-masq",
  "nonMasqueradeCIDRs": ["10.0.0.0/8", "fd00::/8"],
  "masqueradeCIDRs": ["10.128.0.0/16"],
  "snat": [{"to": "192.0.2.9", "protocol": "tcp", "ports": [22]}]
}`

var trips = []struct{ to, want, why string }{
	{"10.240.0.9:443", "10.244.1.2", "nonMasqueradeCIDRs: the container's own"},
	{"10.128.0.9:443", lab.NodeV4, "masqueradeCIDRs, the longer prefix: the node's"},
	{"203.0.113.9:443", lab.NodeV4, "no match: the node's"},
	{"203.0.113.9:22", lab.SpareV4, "snat: a fixed address for SSH"},
	{"[fd00:240::9]:443", "fd00:244:1::2", "nonMasqueradeCIDRs: the container's own"},
	{"[2001:db8:113::9]:443", lab.NodeV6, "no match: the node's"},
}

func main() {
	err := run()
	if err == nil {
		err = showFailOver()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	node, err := lab.NewNode(lab.IptablesNFT)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, node.Close()) }()
	fmt.Printf("\nA throwaway node, %s and %s, in namespaces: no packet leaves this machine.\n", lab.NodeV4, lab.NodeV6)
	fmt.Printf("Its conflist has the bridge plugin, then:\n\n%s\n\n", entry)

	pods := lab.NewNetwork("pods", lab.Bridge("cni0", "10.244.1.0/24", "fd00:244:1::/64"), lab.Config{}.With(entry))
	web, err := node.RunContainer("web", pods)
	if err != nil {
		return fmt.Errorf("ADD: %w", err)
	}
	fmt.Printf("ADD: the container has %s and %s.\n\n", web.V4(), web.V6())
	if err := printTrips(web); err != nil {
		return err
	}

	if err := web.Del(pods); err != nil {
		return fmt.Errorf("DEL: %w", err)
	}
	records, err := node.Records()
	fmt.Printf("\nDEL: %d records are left.\n", len(records))
	return err
}

func printTrips(web *lab.Container) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "DESTINATION\tTHE LISTENER SAW\tWHY")
	for _, trip := range trips {
		seen, err := web.SeenBy(trip.to)
		if err != nil {
			return err
		}
		if seen != trip.want {
			return fmt.Errorf("%s saw %s, but should see %s (%s)", trip.to, seen, trip.want, trip.why)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", trip.to, seen, trip.why)
	}
	return table.Flush()
}
