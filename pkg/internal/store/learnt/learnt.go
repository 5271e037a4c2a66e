// Package learnt keeps the addresses that were learnt for the names in hosts, so that they
// outlast a flush and the watcher. Only the watcher writes them, and it takes no lock.
//
// Each container has a file of JSON lines, in which an address's last line counts.
// Nothing is synced to disk: a power cut ends the containers too.
package learnt

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
)

// Shared stands for a container's key, for what the watcher has looked up for them all.
const Shared names.Key = "all"

const (
	suffix  = ".jsonl"
	version = 1
	header  = `{"version":1}` + "\n"
)

// Address is one line. Its times are Unix seconds.
type Address struct {
	Addr netip.Addr `json:"address"`
	// Names has the latest last. A line with none forgets the address.
	Names []string `json:"names,omitempty"`
	// Since is when it got its latest name, and Seen when it was last looked up or found in use.
	Since int64 `json:"since,omitempty"`
	Seen  int64 `json:"seen,omitempty"`
	// Expires is the end of its TTL.
	Expires int64 `json:"expires,omitempty"`
	// Uses is what the kernel had counted for it when it was last looked at.
	Uses uint64 `json:"uses,omitempty"`
}

// Store is a dataDir.
type Store struct{ Dir string }

func (s Store) folder() string { return filepath.Join(s.Dir, "learnt") }

func (s Store) path(key names.Key) string { return filepath.Join(s.folder(), string(key)+suffix) }

func appendLines(text []byte, lines []Address) []byte {
	for _, line := range lines {
		encoded, _ := json.Marshal(line) // addresses, strings and numbers always encode
		text = append(append(text, encoded...), '\n')
	}
	return text
}

// Append adds to a file that exists. After an error, only Replace may follow.
func (s Store) Append(key names.Key, lines []Address) error {
	file, err := os.OpenFile(s.path(key), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(appendLines(nil, lines))
	return errors.Join(err, file.Close())
}

// Replace writes a file anew.
func (s Store) Replace(key names.Key, all []Address) error {
	return atomicfile.Write(s.path(key), appendLines([]byte(header), all))
}

// Forget removes a container's file.
func (s Store) Forget(key names.Key) error {
	if err := os.Remove(s.path(key)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Keep forgets every container but some.
func (s Store) Keep(keys []names.Key) (err error) {
	files, _ := os.ReadDir(s.folder()) // most nodes have none
	for _, file := range files {
		stem, _, _ := strings.Cut(file.Name(), suffix)
		if key, isKey := names.ParseKey(stem); isKey && !slices.Contains(keys, key) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(s.folder(), file.Name())))
		}
	}
	return err
}

// Clear is for a node whose policy has no hosts any more.
func (s Store) Clear() error { return os.RemoveAll(s.folder()) }
