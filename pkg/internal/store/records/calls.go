package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

// Call is an ADD that the wrapper passed to portmap or firewall, kept so that
// it can be made again.
type Call struct {
	Version int `json:"version"`
	names.Attachment
	BootID string         `json:"bootID"`
	Plugin backend.Plugin `json:"plugin"`
	// Path is the real plugin's, and Env holds the variables that it was given.
	Path  string          `json:"path"`
	Env   []string        `json:"env"`
	Input json.RawMessage `json:"input"`

	// HostLink tells the container from an earlier or later one under the same names.
	HostLink links.Link `json:"hostLink,omitzero"`
	// Addresses and Ports say which rules it makes.
	Addresses []netip.Addr       `json:"addresses"`
	Ports     []backend.HostPort `json:"ports,omitempty"`
	// Unseen is set if they may be firewalld's, which we cannot read.
	Unseen bool `json:"unseen,omitempty"`
}

func (s Store) callDir() string { return filepath.Join(s.Dir, "calls") }

func (s Store) callPath(key names.Key, plugin backend.Plugin) string {
	return filepath.Join(s.callDir(), string(key)+"."+string(plugin)+recordSuffix)
}

// SaveCall replaces the attachment's call to that plugin.
func (s Store) SaveCall(c Call) error {
	c.Version = Version
	data, err := json.Marshal(c)
	if err != nil {
		return fmt.Errorf("encoding the call to %s: %w", c.Plugin, err)
	}
	return atomicfile.Write(s.callPath(c.Key(), c.Plugin), data)
}

// HasCall reports whether there is anything to forget.
func (s Store) HasCall(key names.Key, plugin backend.Plugin) bool {
	_, err := os.Lstat(s.callPath(key, plugin))
	return err == nil
}

// ForgetCall removes the attachment's call to that plugin.
func (s Store) ForgetCall(key names.Key, plugin backend.Plugin) error {
	return errors.Join(removeFile(s.callPath(key, plugin)+atomicfile.TempSuffix), removeFile(s.callPath(key, plugin)))
}

// ForgetCalls removes all the attachment's calls.
func (s Store) ForgetCalls(key names.Key) error {
	return errors.Join(s.ForgetCall(key, backend.Firewall), s.ForgetCall(key, backend.Portmap))
}

// forgetCallsOf spares the calls of a later container. In a chain, portmap's ADD
// comes before ours, so the record may still be that of the ID's last container.
func (s Store) forgetCallsOf(gone Removal) (err error) {
	for _, plugin := range []backend.Plugin{backend.Firewall, backend.Portmap} {
		var c Call
		if gone.Swept != nil {
			c, _ = readCall(s.callPath(gone.Key, plugin))
		}
		if c.HostLink == (links.Link{}) || c.HostLink == gone.Swept.HostLink {
			err = errors.Join(err, s.ForgetCall(gone.Key, plugin))
		}
	}
	return err
}

func readCall(path string) (c Call, ok bool) {
	data, _ := os.ReadFile(path)
	ok = json.Unmarshal(data, &c) == nil && c.Version == Version
	return c, ok
}

// Calls returns those of one boot that can be read. The wrapper's CHECK writes a lost one again.
func (s Store) Calls(bootID string) (calls []Call) {
	files, _ := os.ReadDir(s.callDir())
	for _, file := range files {
		path := filepath.Join(s.callDir(), file.Name())
		if c, ok := readCall(path); ok && c.BootID == bootID && path == s.callPath(c.Key(), c.Plugin) {
			calls = append(calls, c)
		}
	}
	return calls
}

// tidyCalls spares young ones: in a chain, portmap's ADD comes before the record.
func (s Store) tidyCalls() error {
	const longestADD = 10 * time.Minute
	var errs []error
	files, _ := os.ReadDir(s.callDir())
	for _, file := range files {
		key, _, _ := strings.Cut(file.Name(), ".")
		_, recordErr := os.Stat(s.Path(names.Key(key)))
		info, err := file.Info()
		if err == nil && errors.Is(recordErr, os.ErrNotExist) && time.Since(info.ModTime()).Abs() > longestADD {
			errs = append(errs, removeFile(filepath.Join(s.callDir(), file.Name())))
		}
	}
	return errors.Join(errs...)
}
