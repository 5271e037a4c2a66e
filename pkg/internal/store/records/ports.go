package records

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/rules/backend"
)

func (s Store) portsPath() string { return filepath.Join(s.Dir, "ports.cache") }

// A kernel's handles mean nothing in another boot or namespace.
func portsHeading(state *State) []byte {
	return fmt.Appendf(nil, "%d %s %d\n", Version, state.BootID, state.NetNS)
}

// Ports returns what was last read of portmap's chains; nothing if that is damaged.
func (s Store) Ports(state *State) *backend.PortCache {
	data, _ := os.ReadFile(s.portsPath())
	var cache backend.PortCache
	if lines, isCurrent := bytes.CutPrefix(data, portsHeading(state)); !isCurrent || cache.UnmarshalText(lines) != nil {
		return &backend.PortCache{}
	}
	return &cache
}

// SavePorts writes the cache if it has changed.
func (s Store) SavePorts(state *State, cache *backend.PortCache) error {
	if !cache.Changed {
		return nil
	}
	if len(cache.Chains) == 0 {
		return s.ForgetPorts()
	}
	return atomicfile.Write(s.portsPath(), cache.AppendLines(portsHeading(state)))
}

// ForgetPorts comes before a rule is taken out of one of those chains, which
// another could then replace unnoticed.
func (s Store) ForgetPorts() error { return removeFile(s.portsPath()) }
