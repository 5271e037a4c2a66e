package oldiptables

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	settingsFile = "settings.json"
	journalFile  = "journal.jsonl"
	// RivalName is the command that runs the rival writer until it is killed.
	// The integration suite starts it in each node.
	RivalName = "on-boot"
)

// Settings say what the shim in a folder pretends to be.
type Settings struct {
	Release Release `json:"release"`
	// OnlyFor, if set, is the name of the one program that meets the old
	// release. Others, such as a spec's own set-up, get today's iptables, which
	// then waits for both locks.
	OnlyFor string `json:"onlyFor"`
}

// Call is an entry in the journal.
type Call struct {
	Program string   `json:"program"`
	Args    []string `json:"args"`
	// Held is what the call and its caller held when the real program started.
	Held Locks `json:"held"`
	// Idle marks a restore whose input was empty, which changes nothing.
	Idle bool `json:"idle,omitempty"`
	// Complaint is set if the call used something that the release lacks.
	Complaint string `json:"complaint,omitempty"`
}

// IsRestore reports whether the call ran iptables-restore or ip6tables-restore.
func (c Call) IsRestore() bool { return isRestore(c.Program) }

// Folder holds the shim under each of iptables' names. Put it first on PATH.
type Folder string

// Install fills the folder. binary is the built ./shim.
func (f Folder) Install(binary string, settings Settings) error {
	program, err := os.ReadFile(binary)
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	err = errors.Join(
		os.WriteFile(f.path("shim"), program, 0o755),
		os.WriteFile(f.path(settingsFile), encoded, 0o644),
		os.Symlink("shim", f.path(RivalName)))
	for _, tool := range []string{"iptables", "ip6tables"} {
		for _, job := range []string{"", "-restore", "-save"} {
			err = errors.Join(err, os.Symlink("shim", f.path(tool+job)))
		}
	}
	return err
}

// Journal returns the calls that met the old release, and the rival's writes.
func (f Folder) Journal() ([]Call, error) {
	lines, err := os.ReadFile(f.path(journalFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var calls []Call
	for line := range bytes.Lines(lines) {
		var call Call
		if err := json.Unmarshal(line, &call); err != nil {
			return nil, err
		}
		calls = append(calls, call)
	}
	return calls, nil
}

func (f Folder) path(name string) string { return filepath.Join(string(f), name) }

func (f Folder) settings() (settings Settings, err error) {
	encoded, err := os.ReadFile(f.path(settingsFile))
	if err != nil {
		return settings, err
	}
	err = json.Unmarshal(encoded, &settings)
	return settings, err
}

func (f Folder) record(call Call) error {
	journal, err := os.OpenFile(f.path(journalFile), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(journal).Encode(call), journal.Close())
}
