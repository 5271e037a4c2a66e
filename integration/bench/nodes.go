package main

import (
	"cmp"
	"crypto/sha512"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"

	"ip-masq/integration/lab"
)

const (
	networkName = "pods"
	bridgeName  = "cni0"
	subnet      = "10.244.0.0/16"
	policyFile  = lab.PolicyDir + "/policy.yaml"
	manyRanges  = 5000
	manyRules   = 20000
)

type bench struct {
	checkout string
	nodes    []*lab.Node
}

func (b *bench) program(name string) string { return filepath.Join(b.checkout, "bin", name) }

func (b *bench) newNode() *lab.Node {
	node := must(lab.NewNode(lab.IptablesNFT))
	b.nodes = append(b.nodes, node)
	return node
}

func (b *bench) newNodeBeside(foreignRules int) *lab.Node {
	node := b.newNode()
	if foreignRules > 0 {
		check(node.Exec(lab.Command{Args: []string{"iptables-restore", "--noflush"}, Stdin: serviceRules(foreignRules)}).Err())
	}
	return node
}

func (b *bench) closeNodes() {
	for _, node := range b.nodes {
		_ = node.Close()
	}
	b.nodes = nil
}

// ranges returns n ranges that neither touch nor come in order.
func ranges(n int) []string {
	const stride = 2003 // a prime
	list := make([]string, n)
	for i := range list {
		at := i * stride % n
		list[i] = fmt.Sprintf("100.%d.%d.0/25", 64+at/256, at%256)
	}
	return list
}

func policyWith(n int) string {
	return "nonMasqueradeCIDRs:\n- " + strings.Join(ranges(n), "\n- ") + "\n"
}

func otherID(i int) string { return fmt.Sprintf("%064x", i) }

func otherAddress(i int) string { return fmt.Sprintf("10.244.%d.%d", 100+i/250, 1+i%250) }

func bridge() lab.Config { return lab.Bridge(bridgeName, subnet) }

// ourNode is a node of real containers. pod, the measured one, is the oldest.
type ourNode struct {
	*lab.Node
	network lab.Network
	pod     *lab.Container
}

func (b *bench) newOurNode(v variant) ourNode {
	n := ourNode{Node: b.newNodeBeside(v.foreignRules)}
	if v.release != "" {
		useRelease(n.Node, v.release)
	}
	settings, inFile := cmp.Or(v.settings, "{}"), max(v.fileRanges, 2)
	if v.conflistRanges > 0 {
		settings = `{"nonMasqueradeCIDRs": ` + string(must(json.Marshal(ranges(v.conflistRanges)))) + `}`
	}
	check(n.WriteFile(policyFile, policyWith(inFile)))
	check(n.WriteFile(lab.PolicyDir+"/requests.yaml", "allowRequests: {nonMasqueradeCIDRs: [172.16.0.0/16]}"))
	if v.gateways {
		check(n.WriteFile(lab.PolicyDir+"/gateways.yaml", gatewayPolicy))
	}
	backend := lab.Nftables
	if v.backend != backend.Name {
		backend = lab.NFT
	}
	n.network = lab.NewNetwork(networkName, bridge(), backend.Plugin(settings))
	if v.gateways {
		// ADD reads it to see that no plugin follows, as on a real node.
		check(n.WriteFile("/etc/cni/net.d/10-pods.conflist", n.network.JSON()))
	}
	n.pod = must(n.RunContainer("pod", n.network))

	others := make([]*lab.Container, v.others)
	for i := range others {
		others[i] = must(n.NewContainer(otherID(i)))
		check(others[i].PlugInto(bridgeName, netip.MustParsePrefix(otherAddress(i)+"/16")))
		check(n.WriteFile("/var/lib/cni/networks/"+networkName+"/"+otherAddress(i), otherID(i)+"\r\neth0"))
	}
	if v.kind == throughWrapper {
		check(n.WriteFile(lab.PolicyDir+"/backend.yaml", "backend: "+backend.Setting))
		n.addThroughWrapper(others)
	} else {
		n.addEach(others, v.ports)
	}
	// A sweep that took the others for dead would flatter every figure.
	check(n.Tool("gc").Err())
	check(n.Tool("sync").Err())
	if records := must(n.Records()); len(records) != v.others+1 {
		check(fmt.Errorf("%d records for %d containers", len(records), v.others+1))
	}
	if ports := strings.Count(must(n.Run("iptables-save")), "-j DNAT --to-destination 10.244."); v.ports && ports != v.others {
		check(fmt.Errorf("%d host ports for %d containers", ports, v.others))
	}
	return n
}

func (n ourNode) addEach(containers []*lab.Container, withPorts bool) {
	for i, c := range containers {
		call := c.Call("ADD", n.network)
		if withPorts {
			call = otherPort(i).into(call)
		}
		check(n.Plugin(call).Err())
	}
	if withPorts {
		fillAsPortmap(n.Node, len(containers))
	}
}

// serviceRules returns n rules in the shape of kube-proxy's: many short chains.
func serviceRules(n int) string {
	var chains, rules strings.Builder
	for i := range n / 4 {
		fmt.Fprintf(&chains, ":SVC-%d - [0:0]\n", i)
		fmt.Fprintf(&rules, "-A SERVICES -d 10.96.%d.%d/32 -j SVC-%d\n", i/250, 1+i%250, i)
		for port := range 3 {
			fmt.Fprintf(&rules, "-A SVC-%d -p tcp --dport %d -j DNAT --to-destination 10.245.0.1\n", i, 80+port)
		}
	}
	return "*nat\n:SERVICES - [0:0]\n" + chains.String() + "-A PREROUTING -j SERVICES\n" + rules.String() + "COMMIT\n"
}

func masqueradingBridge(backend string) lab.Config {
	if backend == lab.NFT.Name {
		backend = "iptables"
	}
	return bridge().With(fmt.Sprintf(`{"ipMasq": true, "ipMasqBackend": %q}`, backend))
}

// fillAsBridge loads the rules that bridge's ipMasq has for n containers. Its
// own ADD would take minutes to make a thousand.
func fillAsBridge(node *lab.Node, backend string, n int) {
	hash := func(text string, digits int) string { return fmt.Sprintf("%x", sha512.Sum512([]byte(text)))[:digits] }
	var script strings.Builder
	if backend == lab.Nftables.Name {
		script.WriteString("add table inet cni_plugins_masquerade\nadd chain inet cni_plugins_masquerade masq_checks\n")
		for i := range n {
			comment := fmt.Sprintf("%s-%s, net: %s, if: eth0, id: %s", hash(networkName, 16), hash("eth0:"+otherID(i), 16), networkName, otherID(i))
			fmt.Fprintf(&script, "add rule inet cni_plugins_masquerade masq_checks ip saddr %s ip daddr != %s masquerade comment %q\n", otherAddress(i), subnet, comment)
		}
		check(node.Exec(lab.Command{Args: []string{"nft", "-f", "-"}, Stdin: script.String()}).Err())
		return
	}
	for i := range n {
		chain := "CNI-" + hash(networkName+otherID(i), 24)
		tag := fmt.Sprintf("-m comment --comment %q", fmt.Sprintf("name: %q id: %q", networkName, otherID(i)))
		fmt.Fprintf(&script, "-N %[1]s\n-A %[1]s -d %[2]s %[3]s -j ACCEPT\n-A %[1]s ! -d 224.0.0.0/4 %[3]s -j MASQUERADE\n-A POSTROUTING -s %[4]s %[3]s -j %[1]s\n",
			chain, subnet, tag, otherAddress(i))
	}
	restore(node, "nat", script.String())
}
