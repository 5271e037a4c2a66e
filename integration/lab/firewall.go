package lab

import (
	"fmt"
	"path/filepath"
)

// Flush removes every NAT and filter rule and chain of a back end, whoever made them, as a
// firewall reload does.
func (n *Node) Flush(backend Backend) error {
	if backend.Iptables == IptablesNFT {
		return n.Sh("nft flush ruleset")
	}
	return n.Sh(`for family in ip ip6; do printf '*nat\nCOMMIT\n*filter\nCOMMIT\n' | ${family}tables-legacy-restore --wait; done`)
}

// SaveRules saves a back end's rules with its own tools, as a distribution does
// at shutdown. The returned function replaces the node's rules with them, also
// after a Reboot.
func (n *Node) SaveRules(backend Backend) (restore func() error, err error) {
	file := filepath.Join(n.Dir, "saved-rules")
	save := fmt.Sprintf("for family in ip ip6; do ${family}tables-%s-save >%s.$family; done", backend.Iptables, file)
	load := fmt.Sprintf("for family in ip ip6; do ${family}tables-%s-restore --wait <%s.$family; done", backend.Iptables, file)
	if backend == Nftables {
		save, load = "{ echo flush ruleset; nft list ruleset; } >"+file, "nft -f "+file
	}
	return func() error { return n.Sh(load) }, n.Sh(save)
}
