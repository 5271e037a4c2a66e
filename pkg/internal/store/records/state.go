package records

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/xtables"
)

// State is what is remembered for one boot. All of it can be found out again,
// so a file that is damaged, newer or from an earlier boot reads as empty.
type State struct {
	Version int    `json:"version"`
	BootID  string `json:"bootID"`
	// NetNS is the inode of the namespace in which the runtime last called ADD.
	NetNS uint64 `json:"netns,omitempty"`

	// NFTables is nil until probed, and then "" or why it cannot be used.
	NFTables *string          `json:"nftables,omitempty"`
	Programs xtables.Programs `json:"programs,omitempty"`
	Stamps   []backend.Stamp  `json:"stamps,omitempty"`
	Networks []*Network       `json:"networks,omitempty"`

	SweepRemovals uint64    `json:"sweepRemovals,omitempty"`
	DriftRepairs  uint64    `json:"driftRepairs,omitempty"`
	PolicyErrors  uint64    `json:"policyErrors,omitempty"`
	LastGoodSync  time.Time `json:"lastGoodSync,omitzero"`

	onDisk []byte
}

// Network is what sweeps have learnt about a network.
type Network struct {
	Name     string         `json:"name"`
	Swept    time.Time      `json:"swept,omitzero"`
	LeaseDir string         `json:"leaseDir,omitempty"`
	Subnets  []netip.Prefix `json:"subnets,omitempty"`
}

// BootID returns the kernel's name for this boot.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", fmt.Errorf("reading the boot ID; is /proc mounted? %w", err)
	}
	return strings.TrimSpace(string(id)), nil
}

func (s Store) statePath() string { return filepath.Join(s.Dir, "state.json") }

// State returns the state of this boot.
func (s Store) State(bootID string) *State {
	data, _ := os.ReadFile(s.statePath())
	var state State
	if json.Unmarshal(data, &state) != nil || state.Version != Version || state.BootID != bootID || slices.Contains(state.Networks, nil) {
		state = State{Version: Version, BootID: bootID}
	}
	state.onDisk = data
	return &state
}

// SaveState writes the state if it has changed. It writes in place, padded
// with spaces, which is quicker than a rename and works on a full disk.
func (s Store) SaveState(state *State) error {
	data, err := json.Marshal(state)
	if err != nil {
		return fmt.Errorf("encoding the state: %w", err)
	}
	data = append(data, bytes.Repeat([]byte(" "), max(0, len(state.onDisk)-len(data)))...)
	if bytes.Equal(data, state.onDisk) {
		return nil
	}
	file, err := os.OpenFile(s.statePath(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	state.onDisk = data
	return errors.Join(err, file.Close())
}

// Stamp returns a place's stamp, whose Epoch is empty if it has none.
func (s *State) Stamp(place backend.RuleSet) backend.Stamp {
	if i := slices.IndexFunc(s.Stamps, func(stamp backend.Stamp) bool { return stamp.RuleSet == place }); i >= 0 {
		return s.Stamps[i]
	}
	return backend.Stamp{RuleSet: place}
}

// SetStamp replaces a place's stamp.
func (s *State) SetStamp(stamp backend.Stamp) {
	s.Stamps = slices.DeleteFunc(s.Stamps, func(old backend.Stamp) bool { return old.RuleSet == stamp.RuleSet })
	if stamp.Epoch != "" {
		s.Stamps = append(s.Stamps, stamp)
	}
}

// Network returns a network's state, adding it if it is new.
func (s *State) Network(name string) *Network {
	i := slices.IndexFunc(s.Networks, func(n *Network) bool { return n.Name == name })
	if i < 0 {
		i, s.Networks = len(s.Networks), append(s.Networks, &Network{Name: name})
	}
	return s.Networks[i]
}
