package dns

import (
	"net/netip"
	"os"
	"strings"
)

// The files that name a node's resolvers. The second has systemd-resolved's upstreams.
const (
	ResolvConf         = "/etc/resolv.conf"
	UpstreamResolvConf = "/run/systemd/resolve/resolv.conf"
)

// Nameservers returns those of the files that can be read, in order.
func Nameservers(paths ...string) (servers []netip.Addr) {
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		for line := range strings.Lines(string(text)) {
			words := strings.Fields(line)
			if len(words) < 2 || words[0] != "nameserver" {
				continue
			}
			if addr, err := netip.ParseAddr(words[1]); err == nil {
				servers = append(servers, addr.Unmap())
			}
		}
	}
	return servers
}
