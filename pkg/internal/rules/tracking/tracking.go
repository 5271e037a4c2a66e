// Package tracking turns on connection tracking, which the kernel does for a
// family only while some rule asks for it. Its rules are in a chain that no packet reaches.
package tracking

import (
	"errors"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// chain goes with the next change of our iptables rules, if we are killed.
const chain = iptables.Prefix + "-TRACK"

// Start tracks a family's connections until stop is called. setting is the policy's backend.
func Start(setting string, f plan.Family) (stop func() error, err error) {
	if setting != "auto" && setting != string(backend.NFTables) {
		return startInIPTables(setting, f)
	}
	stop, err = startInNFTables(f)
	if err == nil {
		return stop, nil
	}
	stop, fallbackErr := startInIPTables("iptables", f)
	if fallbackErr != nil {
		return nil, errors.Join(err, fallbackErr)
	}
	return stop, nil
}

// startInNFTables needs Linux 5.12, for a table that goes with our socket.
func startInNFTables(f plan.Family) (func() error, error) {
	// A pod has process numbers of its own, so one alone may repeat.
	unique := strconv.Itoa(os.Getpid()) + "_" + strconv.Itoa(time.Now().Nanosecond())
	b := nft.Batch{Table: nft.TableID{Family: unix.NFPROTO_IPV4, Name: "cni_ip_masq_track_" + unique}}
	if f == plan.IPv6 {
		b.Table.Family = unix.NFPROTO_IPV6
	}
	b.AddOwnedTable()
	b.AddChain("track")
	b.AddRules("track", []nft.Exprs{nft.Exprs{}.Ct(unix.NFT_CT_STATE).AnyBit(1)})
	conn := new(nfnetlink.Conn)
	err := conn.OpenAsOwner()
	if err == nil {
		err = b.Commit(conn)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return func() error { conn.Close(); return nil }, nil
}

func startInIPTables(setting string, f plan.Family) (func() error, error) {
	tool, err := findTool(setting, f)
	if err != nil {
		return nil, err
	}
	var start, end xtables.Script
	start.Reset(chain)
	start.Do("-A", chain, "-m conntrack --ctstate NEW -j RETURN")
	end.Delete(chain)
	if _, err := tool.Restore(start.For("nat")); err != nil {
		return nil, err
	}
	return func() error {
		_, err := tool.Restore(end.For("nat"))
		return err
	}, nil
}

func findTool(setting string, f plan.Family) (*xtables.Tool, error) {
	tools := xtables.Tools{Probes: &backend.Probes{}}
	if setting == "iptables" {
		return tools.Own(f)
	}
	return tools.For(backend.RuleSetOf(backend.Name(setting), f))
}
