package learnt

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
)

// Status is what the watcher tells doctor and the metrics.
type Status struct {
	Version int `json:"version"`
	// AtLimit counts the lookups that failed because their container had no room, and
	// NotStored those whose addresses could not be written down or given to the kernel.
	AtLimit   uint64 `json:"atLimit,omitempty"`
	NotStored uint64 `json:"notStored,omitempty"`
	// Troubles holds the latest.
	Troubles []Trouble `json:"troubles,omitempty"`
}

// Trouble is a container that is at its limit, or that asks a Resolver which is not trusted.
type Trouble struct {
	Container names.Key  `json:"container"`
	Resolver  netip.Addr `json:"resolver,omitzero"`
	Time      time.Time  `json:"time"`
}

func (s Store) statusPath() string { return filepath.Join(s.folder(), "status.json") }

// Status is empty if the file is missing, damaged or newer.
func (s Store) Status() (status Status) {
	if text, err := os.ReadFile(s.statusPath()); err != nil || json.Unmarshal(text, &status) != nil || status.Version != version {
		return Status{}
	}
	return status
}

// PutStatus replaces it.
func (s Store) PutStatus(status Status) error {
	status.Version = version
	text, err := json.Marshal(status)
	if err != nil {
		return err
	}
	return atomicfile.Write(s.statusPath(), append(text, '\n'))
}
