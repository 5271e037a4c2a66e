package lab

import (
	"regexp"
	"strings"
)

var (
	changingText = regexp.MustCompile(`(?m)^#.*\n| \[\d+:\d+\]`)
	ourNames     = regexp.MustCompile(`(?m)^.*(CNI-IPM|cni_ip_masq).*$`)
)

// Rules returns all the node's rules, less counters and dates: both families
// of both iptables variants, then nftables, which shows iptables-nft's again.
func (n *Node) Rules() (string, error) {
	rules, err := n.Run("sh", "-ec", `PATH=`+strings.Join(systemPath, ":")+`
		for variant in legacy nft; do iptables-$variant-save; ip6tables-$variant-save; done
		nft --stateless list ruleset`)
	return changingText.ReplaceAllString(rules, ""), err
}

// Records returns the paths of the product's records.
func (n *Node) Records() ([]string, error) {
	return n.Glob(DataDir + "/attachments/*")
}

// Leftovers returns each chain, jump, table, record and index entry of the
// product. A node with no containers has none.
func (n *Node) Leftovers() ([]string, error) {
	rules, err := n.Rules()
	if err != nil {
		return nil, err
	}
	records, err := n.Records()
	if err != nil {
		return nil, err
	}
	index, err := n.Glob(DataDir + "/addresses/*")
	return append(append(ourNames.FindAllString(rules, -1), records...), index...), err
}
