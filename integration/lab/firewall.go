package lab

import (
	"fmt"
	"path/filepath"
)

// Flush removes every NAT, mangle and filter rule and chain of a back end, whoever made them, as a
// firewall reload does.
func (n *Node) Flush(backend Backend) error {
	if backend.Iptables == IptablesNFT {
		return n.Sh("nft flush ruleset")
	}
	return n.Sh(`for family in ip ip6; do printf '*nat\nCOMMIT\n*mangle\nCOMMIT\n*filter\nCOMMIT\n' | ${family}tables-legacy-restore --wait; done`)
}

// SaveRules saves a back end's rules with its own tools, as a distribution does
// at shutdown. The returned function replaces the node's rules with them, also
// after a Reboot.
func (n *Node) SaveRules(backend Backend) (restore func() error, err error) {
	file := filepath.Join(n.Dir, "saved-rules")
	save := fmt.Sprintf("for family in ip ip6; do ${family}tables-%s-save >%s.$family; done", backend.Iptables, file)
	load := fmt.Sprintf("for family in ip ip6; do ${family}tables-%s-restore --wait <%s.$family; done", backend.Iptables, file)
	if backend.Iptables == IptablesNFT {
		// Our native tables are not in what iptables saves.
		const ours = `nft list tables | grep ' cni_ip_masq' | while read -r table; do `
		save += "; " + ours + `nft list $table; done >` + file + ".nft"
		load += "; { " + ours + `echo delete $table; done; cat ` + file + ".nft; } | nft -f -"
	}
	if backend == Nftables {
		save, load = "{ echo flush ruleset; nft list ruleset; } >"+file, "nft -f "+file
	}
	return func() error { return n.Sh(load) }, n.Sh(save)
}

// SaveAllRules is SaveRules for a node that mixes them: it saves what the
// iptables on its PATH shows, and the CNI plugins' own nftables tables. The
// returned function loads them after a Reboot.
func (n *Node) SaveAllRules() (restore func() error, err error) {
	inFolder := fmt.Sprintf("cd %q; PATH=$PWD/alternatives:$PATH\n", n.Dir)
	const save = `iptables-save >saved.ip; ip6tables-save >saved.ip6
		nft list tables | while read -r _ family name; do
			case $name in cni_*) nft list table $family $name; esac
		done >saved.nft`
	const load = `iptables-restore --wait <saved.ip; ip6tables-restore --wait <saved.ip6; nft -f saved.nft`
	return func() error { return n.Sh(inFolder + load) }, n.Sh(inFolder + save)
}

// RemoveCommentMatch makes iptables refuse "-m comment" from now on, also after a
// Reboot, as it does on a kernel without xt_comment.
func (n *Node) RemoveCommentMatch() error {
	n.noCommentMatch = true
	return n.Sh(`for library in /usr/lib*/xtables/libxt_comment.so /usr/lib/*/xtables/libxt_comment.so; do
			[ ! -e "$library" ] || mount --bind /dev/null "$library"
		done
		if iptables -m comment -h >/dev/null 2>&1; then echo "cannot hide iptables' comment match"; exit 1; fi`)
}
