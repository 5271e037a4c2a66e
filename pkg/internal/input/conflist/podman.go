package conflist

import (
	"os"
	"path/filepath"
	"strings"
)

// NetavarkNote says why a conflist is of no use to such a podman.
const NetavarkNote = "podman on this node uses netavark, which runs no CNI plugin, so its containers do not get the policy"

// Podman says where podman keeps its choice of a network back end.
type Podman struct {
	// Chosen is the file in which it notes the one that it chose by itself.
	Chosen string
	// Leases is the file that it has once it has called netavark during this boot.
	Leases string
	// Settings are patterns of the files that overrule it, the last one winning.
	Settings []string
}

// UsesNetavark is false too where podman is absent, or has never run.
func (p Podman) UsesNetavark() bool {
	backend, _, _ := readText(p.Chosen)
	if _, err := os.Stat(p.Leases); err == nil {
		backend = "netavark"
	}
	for _, pattern := range p.Settings {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			text, _, _ := readText(path)
			for line := range strings.Lines(text) {
				line, _, _ = strings.Cut(line, "#")
				key, value, _ := strings.Cut(line, "=")
				value = strings.Trim(value, "\"' \t\r\n")
				if strings.TrimSpace(key) == "network_backend" && value != "" {
					backend = value
				}
			}
		}
	}
	return strings.TrimSpace(backend) == "netavark"
}
