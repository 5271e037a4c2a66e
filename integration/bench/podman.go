package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"

	"ip-masq/integration/lab"
)

// podmanReport measures what the wrapper adds to the real netavark's setup, beside the usual ADD on the same node.
func (b *bench) podmanReport(rounds int) (text string, missed int) {
	defer b.closeNodes()
	log.Print("Measuring podman's wrapper.")
	usualAdds, plain, added := map[string]*timings{}, map[string]*samples{}, map[string]*samples{}
	var steps []func()
	for _, backend := range backends {
		n := b.newOurNode(variant{backend: backend, others: usual, ports: true})
		check(n.Plugin(n.pod.Call("DEL", n.network)).Err())
		if backend == lab.NFT.Name {
			check(n.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+lab.NFT.Setting))
		}
		usualAdds[backend], plain[backend], added[backend] = &timings{}, &samples{}, &samples{}
		steps = append(steps, b.step(n, usualAdd, usualAdds[backend]), b.netavarkStep(n, plain[backend], added[backend]))
	}
	takeTurns(rounds, steps)

	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s, in %d rounds.\n\n", machine(), rounds)
	missed = writeTargets(&out, []target{
		{name: "netavark's setup alone, ms", measure: func(b string) float64 { return plain[b].median() }},
		{name: "What the wrapper adds at 110, ms", measure: func(b string) float64 { return added[b].median() }},
		{name: "The same ÷ the usual ADD", limits: [2]float64{1.5, 1.5}, measure: func(b string) float64 {
			return added[b].median() / addTime(usualAdds[b])
		}},
	})
	return out.String(), missed
}

// netavarkStep samples one setup without the wrapper, and by how much one with it is slower.
func (b *bench) netavarkStep(n ourNode, plain, added *samples) func() {
	real, home := filepath.Join(b.checkout, ".cache/podman5/lib/podman/netavark"), filepath.Join(n.Dir, "podman")
	wrapper := filepath.Join(home, "netavark")
	check(os.Mkdir(home, 0o755))
	must(n.Run("cp", n.Binary, home+"/ip-masq"))
	check(os.Symlink("ip-masq", wrapper))
	check(os.Symlink(real, home+"/real-netavark"))

	call := func(program, verb string, c *lab.Container, host int) float64 {
		const input = `{"container_id": %[1]q, "container_name": %[1]q,
			"networks": {"podman": {"static_ips": ["10.88.0.%d"], "interface_name": "eth0"}},
			"network_info": {"podman": {"name": "podman", "id": "%064d", "driver": "bridge", "network_interface": "podman0",
				"subnets": [{"subnet": "10.88.0.0/16", "gateway": "10.88.0.1"}], "ipv6_enabled": false, "internal": false, "dns_enabled": false}}}`
		settle()
		return milliseconds(n.Exec(lab.Command{
			Args: []string{program, "--config", "/run/netavark", "--rootless=false", verb, c.NetNS},
			Env:  []string{"NETAVARK_FW=nftables"}, Stdin: fmt.Sprintf(input, c.ID, host, 1),
		}))
	}
	// This one keeps the bridge, and the network's shared rules.
	call(wrapper, "setup", must(n.NewContainer("neighbour")), 2)
	c := must(n.NewContainer("newcomer"))
	timeOf := func(program string, host, wantRecords int) float64 {
		before := len(must(n.Records()))
		took := call(program, "setup", c, host)
		if made := len(must(n.Records())) - before; made != wantRecords {
			check(fmt.Errorf("%s made %d records", program, made))
		}
		call(program, "teardown", c, host)
		return took
	}
	return func() {
		without := timeOf(real, 3, 0)
		*plain, *added = append(*plain, without), append(*added, timeOf(wrapper, 4, 1)-without)
	}
}
