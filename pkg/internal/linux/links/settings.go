package links

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// setting returns 0 for one that the kernel lacks.
func setting(family, link, key string) int {
	text, _ := os.ReadFile(filepath.Join("/proc/sys/net", family, "conf", link, key))
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}

// Forwards reports whether the node forwards what comes in by a link.
func Forwards(link string, ipv6 bool) bool {
	if ipv6 {
		return setting("ipv6", "all", "forwarding") != 0 || setting("ipv6", link, "force_forwarding") != 0
	}
	return setting("ipv4", link, "forwarding") != 0
}

// RPFilter returns the mode of rp_filter that counts for a link.
func RPFilter(link string) int {
	return max(setting("ipv4", "all", "rp_filter"), setting("ipv4", link, "rp_filter"))
}
