package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"

	"ip-masq/integration/lab"
)

// The real portmap and firewall would take many minutes for a thousand
// containers, so their rules are loaded in one go.

const sharedPortRules = `-N CNI-HOSTPORT-DNAT
-N CNI-HOSTPORT-MASQ
-N CNI-HOSTPORT-SETMARK
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-I POSTROUTING -m comment --comment "CNI portfwd requiring masquerade" -j CNI-HOSTPORT-MASQ
-A CNI-HOSTPORT-MASQ -m mark --mark 0x2000/0x2000 -j MASQUERADE
-A CNI-HOSTPORT-SETMARK -m comment --comment "CNI portfwd masquerade mark" -j MARK --set-xmark 0x2000/0x2000
`

// published is a container's one host port.
type published struct {
	id, address string
	port        int
}

func otherPort(i int) published { return published{otherID(i), otherAddress(i), 30000 + i} }

func (p published) chain() string {
	return utils.MustFormatChainNameWithPrefix(networkName, p.id, "DN-")
}

func (p published) jump() string {
	return fmt.Sprintf("CNI-HOSTPORT-DNAT -p tcp -m comment --comment %q -m multiport --dports %d -j %s",
		fmt.Sprintf("dnat name: %q id: %q", networkName, p.id), p.port, p.chain())
}

func (p published) rules() string {
	return fmt.Sprintf(`-N %[1]s
-A %[1]s -s %[2]s -p tcp --dport %[3]d -j CNI-HOSTPORT-SETMARK
-A %[1]s -s 127.0.0.1 -p tcp --dport %[3]d -j CNI-HOSTPORT-SETMARK
-A %[1]s -p tcp --dport %[3]d -j DNAT --to-destination %[4]s:%[5]d
-A %[6]s
`, p.chain(), subnet, p.port, p.address, lab.Port, p.jump())
}

func (p published) removal() string {
	return fmt.Sprintf("-D %s\n-F %[2]s\n-X %[2]s\n", p.jump(), p.chain())
}

// into gives a call the port mapping, as a runtime does.
func (p published) into(call lab.Call) lab.Call {
	call.Input = call.Input.With(fmt.Sprintf(`{"capabilities": {"portMappings": true},
		"runtimeConfig": {"portMappings": [{"hostPort": %d, "containerPort": %d, "protocol": "tcp"}]}}`, p.port, lab.Port))
	return call
}

func restore(node *lab.Node, table, commands string) {
	check(node.Exec(lab.Command{Args: []string{"iptables-restore", "--noflush"}, Stdin: "*" + table + "\n" + commands + "COMMIT\n"}).Err())
}

// fillAsPortmap gives each of n other containers its host port.
func fillAsPortmap(node *lab.Node, n int) {
	var rules strings.Builder
	for i := range n {
		rules.WriteString(otherPort(i).rules())
	}
	restore(node, "nat", sharedPortRules+rules.String())
}

func fillAsFirewall(node *lab.Node, n int) {
	var rules strings.Builder
	rules.WriteString("-N CNI-ADMIN\n-N CNI-FORWARD\n-I FORWARD -j CNI-FORWARD\n-A CNI-FORWARD -j CNI-ADMIN\n")
	for i := range n {
		fmt.Fprintf(&rules, "-A CNI-FORWARD -d %[1]s -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A CNI-FORWARD -s %[1]s -j ACCEPT\n", otherAddress(i))
	}
	restore(node, "filter", rules.String())
}

// checkPortRules holds our imitation to what the real portmap makes.
func (b *bench) checkPortRules() {
	defer b.closeNodes()
	listing := func(node *lab.Node) []string {
		return slices.Sorted(strings.Lines(must(node.Run("iptables", "-t", "nat", "-S"))))
	}
	genuine, imitated, p := b.newNode(), b.newNode(), otherPort(0)
	network := lab.NewNetwork(networkName, bridge(), lab.Portmap().With(`{"backend": "iptables"}`))
	check(must(genuine.NewContainer(p.id)).Pin(p.address).Publish(lab.TCP, p.port).Add(network))
	fillAsPortmap(imitated, 1)
	if want, got := listing(genuine), listing(imitated); !slices.Equal(want, got) {
		check(fmt.Errorf("portmap makes %q, and the benchmark %q", want, got))
	}
}
