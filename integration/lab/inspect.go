package lab

import (
	"encoding/binary"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

var (
	changingText = regexp.MustCompile(`(?m)^#.*\n| \[\d+:\d+\]`)
	ourDevices   = regexp.MustCompile(`^(cni|ip)masq`)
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

// Paths returns each tunnel, route and routing rule of the product.
func (n *Node) Paths() (paths []string, err error) {
	err = n.Do(func() error {
		links, linkErr := netlink.LinkList()
		for _, l := range links {
			if ourDevices.MatchString(l.Attrs().Name) {
				paths = append(paths, "device "+l.Attrs().Name)
			}
		}
		routes, routeErr := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
		for _, r := range routes {
			if r.Table > 1<<16 {
				paths = append(paths, "route "+r.String())
			}
		}
		rules, _ := netlink.RuleList(netlink.FAMILY_ALL) // a kernel may have none
		for _, r := range rules {
			if r.Protocol == unix.RTPROT_KERNEL && !slices.Contains([]int{0, 32766, 32767}, r.Priority) {
				paths = append(paths, r.String())
			}
		}
		return errors.Join(linkErr, routeErr)
	})
	return paths, err
}

// Leftovers returns each chain, jump, table, path, record and index entry of the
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
	paths, pathErr := n.Paths()
	return slices.Concat(ourNames.FindAllString(rules, -1), paths, records, index), errors.Join(err, pathErr)
}

// Transactions returns a number that rises with each change to nftables, iptables-nft's included.
func (h *Host) Transactions() (count uint32, err error) {
	err = h.Do(func() error {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
		request.AddData(&nl.Nfgenmsg{})
		replies, err := request.Execute(unix.NETLINK_NETFILTER, 0)
		if err == nil {
			count = binary.BigEndian.Uint32(replies[0][8:]) // the first attribute
		}
		return err
	})
	return count, err
}
