package docker

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/hold"
)

const (
	// folder also has a lock of its own, which is held for a whole round and taken before the node's.
	folder = config.DefaultDataDir + "/docker"
	// Marker holds the path of dockerd's socket. It exists from install to uninstall.
	Marker    = folder + "/socket"
	statePath = folder + "/state.json"
	// A watcher keeps this file locked.
	watcherPath = folder + "/watcher"
)

// Serves reports whether a dataDir is the one that has Docker's containers.
func Serves(dataDir string) bool { return filepath.Clean(dataDir) == config.DefaultDataDir }

// installedSocket returns "" unless install --docker is in force.
func installedSocket() (string, error) {
	text, err := os.ReadFile(Marker)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	return cmp.Or(strings.TrimSpace(string(text)), defaultSocket), nil
}

// state is what the hold needs before dockerd runs. Docker can tell most of it again, so a damaged file reads as empty.
type state struct {
	// Release is dockerd's major version.
	Release int `json:"release,omitempty"`
	// Bridges are those of the networks that we join, and Internal those of the others.
	Bridges  []string `json:"bridges,omitempty"`
	Internal []string `json:"internal,omitempty"`
	// Earlier holds the senders that were there at install, and have no record. They are never held.
	Earlier []hold.Sender `json:"earlier,omitempty"`
	// Held says, by veth, why a container has no rules.
	Held map[string]string `json:"held,omitempty"`

	onDisk []byte
}

func readState() *state {
	var s state
	data, _ := os.ReadFile(statePath)
	if json.Unmarshal(data, &s) != nil {
		s = state{}
	}
	if s.Held == nil {
		s.Held = map[string]string{}
	}
	s.onDisk = data
	return &s
}

func (s *state) save() error {
	data, err := json.Marshal(s)
	if err != nil || bytes.Equal(data, s.onDisk) {
		return err
	}
	s.onDisk = data
	return atomicfile.WriteSynced(statePath, data)
}

func (s *state) takeNetworks(networks []network) {
	s.Bridges, s.Internal = nil, nil
	for _, n := range networks {
		switch bridge := n.bridge(); {
		case bridge == "":
		case n.Internal:
			s.Internal = append(s.Internal, bridge)
		default:
			s.Bridges = append(s.Bridges, bridge)
		}
	}
	slices.Sort(s.Bridges)
	slices.Sort(s.Internal)
}

// joins reports whether a bridge is of a network that we join, or by its name of one that Docker has yet to tell of.
func (s *state) joins(bridge string) bool {
	id, isNew := strings.CutPrefix(bridge, hold.NewBridges)
	isNew = isNew && len(id) == 12 && strings.Trim(id, "0123456789abcdef") == ""
	return !slices.Contains(s.Internal, bridge) && (isNew || bridge == "docker0" || slices.Contains(s.Bridges, bridge))
}

// ports returns, in order, the veths on those bridges that have an address behind them.
func (s *state) ports(census links.Census) (veths []links.Veth) {
	joined := map[int]bool{}
	for name, index := range census.Bridges {
		joined[index] = s.joins(name)
	}
	for _, index := range slices.Sorted(maps.Keys(census.Veths)) {
		if veth := census.Veths[index]; joined[veth.Bridge] && !veth.Empty && strings.HasPrefix(veth.Name, hold.Veths) {
			veths = append(veths, veth)
		}
	}
	return veths
}

func (s *state) isEarlier(veth string) bool {
	return slices.ContainsFunc(s.Earlier, func(e hold.Sender) bool { return e.Veth == veth })
}
