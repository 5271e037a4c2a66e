package generate

import (
	"fmt"

	"ip-masq/integration/lab"
)

const ipsecPort = 8101

// IPsecCommands returns ip's commands for the node and for the outside, by which
// the containers' own packets to one of Ports go through an ESP tunnel.
func IPsecCommands() (node, outside []string) {
	const key = " aead rfc4106(gcm(aes)) 0x0102030405060708091011121314151617181920 128"
	for i, family := range [][4]string{{lab.NodeV4, lab.OutsideV4, subnetV4, "0.0.0.0/0"}, {lab.NodeV6, lab.OutsideV6, subnetV6, "::/0"}} {
		ends, mode := fmt.Sprintf("src %s dst %s proto esp", family[0], family[1]), fmt.Sprintf(" reqid %d mode tunnel", i+1)
		tunnel, state := ends+mode, fmt.Sprintf("xfrm state add %s spi %d", ends, 256+i)+mode+key
		node, outside = append(node, state), append(outside, state)
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			selector := fmt.Sprintf("xfrm policy add src %s dst %s proto %s dport %d", family[2], family[3], protocol, ipsecPort)
			node, outside = append(node, selector+" dir out tmpl "+tunnel), append(outside, selector+" dir in tmpl "+tunnel+" level use")
		}
	}
	return node, outside
}
