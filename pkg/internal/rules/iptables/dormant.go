package iptables

import (
	"errors"
	"fmt"

	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
)

// nft can make one of iptables-nft's tables dormant. iptables then lists and
// changes its rules as ever, though no packet meets them.

func (v *view) readDormant() error {
	if v.tool.Backend != backend.IPTablesNFT {
		return nil
	}
	for t := range tables {
		state, err := InNFTables(v.tool.Family, t.String()).State(v.conn)
		if err != nil {
			return err
		}
		v.dormant[t] = state == nft.Dormant
	}
	return nil
}

func (v *view) dormantFault(t table) string {
	id := InNFTables(v.tool.Family, t.String())
	return fmt.Sprintf("table %s is dormant (nft add table %[1]s wakes it)", id)
}

// wakeNAT leaves the other tables asleep: waking one would switch on a firewall
// that somebody switched off, and might lock them out.
func (v *view) wakeNAT() error {
	if !v.dormant[nat] {
		return nil
	}
	return InNFTables(v.tool.Family, nat.String()).Wake(v.conn)
}

// leftDormant returns an error if a hook is in a table that wakeNAT leaves asleep.
func (v *view) leftDormant(s backend.Stamp) error {
	for _, h := range s.Hooks().All() {
		if t := hooks[h].table; t != nat && v.dormant[t] {
			return errors.New(v.dormantFault(t))
		}
	}
	return nil
}
