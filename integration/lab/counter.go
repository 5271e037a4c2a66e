package lab

import (
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
)

// Counter counts the packets that reach a host's first hook and match a rule of nft(8).
type Counter struct {
	Match string
	host  *Host
	table string
}

var counters atomic.Int32

// Count starts a Counter.
func (h *Host) Count(match string) (Counter, error) {
	c := Counter{match, h, fmt.Sprint("count", counters.Add(1))}
	return c, h.NFT(fmt.Sprintf("table inet %s { chain in { type filter hook prerouting priority -500; %s counter; }; }", c.table, match))
}

// Packets returns the count so far.
func (c Counter) Packets() (packets int, err error) {
	nft, err := lookPath("nft", systemPath)
	if err != nil {
		return 0, err
	}
	err = c.host.Do(func() error {
		listing, err := exec.Command(nft, "list", "table", "inet", c.table).Output()
		if err != nil {
			return err
		}
		_, after, _ := strings.Cut(string(listing), "counter packets ")
		_, err = fmt.Sscan(after, &packets)
		return err
	})
	return packets, err
}
