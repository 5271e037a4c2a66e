package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
)

// Store is a dataDir. Methods that write need the node lock.
type Store struct {
	Dir string
	// Log, which may be nil, is told of a mapping file that cannot be used.
	Log *slog.Logger

	listing *listing
}

var (
	// ErrNewer marks a file that a later release wrote. It is never changed.
	ErrNewer = errors.New("it was written by a newer ip-masq and is left alone; install that version again")
	// ErrCorrupt marks a file that cannot be understood.
	ErrCorrupt = errors.New("it is damaged")
)

const recordSuffix, tempSuffix = ".json", ".tmp"

func (s Store) recordDir() string { return filepath.Join(s.Dir, "attachments") }

// Path returns where an attachment's record is kept.
func (s Store) Path(key names.Key) string {
	return filepath.Join(s.recordDir(), string(key)+recordSuffix)
}

// versionOf tells a newer file, whose fields may have any type, from a damaged one.
func versionOf(data []byte) error {
	var file struct {
		Version int `json:"version"`
	}
	if json.Unmarshal(data, &file) == nil && file.Version > Version {
		return fmt.Errorf("has format version %d: %w", file.Version, ErrNewer)
	}
	return fmt.Errorf("cannot be read: %w", ErrCorrupt)
}

// Load returns a record, or nil if there is none.
func (s Store) Load(key names.Key) (*Record, error) {
	data, err := os.ReadFile(s.Path(key))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("reading a record: %w", err)
	}
	var r Record
	if json.Unmarshal(data, &r) != nil || !r.valid(key) {
		return nil, fmt.Errorf("record %s %w", s.Path(key), versionOf(data))
	}
	return &r, nil
}

func (r *Record) valid(key names.Key) bool {
	known := func(p backend.RuleSet) bool { return p.Backend == r.Backend }
	invalid := func(p netip.Prefix) bool { return !p.IsValid() }
	return r.Version == Version && r.Key() == key && r.BootID != "" &&
		slices.ContainsFunc(backend.RuleSets(), known) && !slices.ContainsFunc(r.Addresses, invalid)
}

// Unreadable is a record that Load refused.
type Unreadable struct {
	Key names.Key
	Err error
}

func (s Store) readAll() ([]*Record, []Unreadable, error) {
	files, err := os.ReadDir(s.recordDir())
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, nil, fmt.Errorf("listing the records: %w", err)
	}
	var all []*Record
	var unreadable []Unreadable
	for _, file := range files {
		stem, isRecord := strings.CutSuffix(file.Name(), recordSuffix)
		key, isKey := names.ParseKey(stem)
		if !isRecord || !isKey {
			continue
		}
		if r, err := s.Load(key); err != nil {
			unreadable = append(unreadable, Unreadable{key, err})
		} else if r != nil {
			all = append(all, r)
		}
	}
	return all, unreadable, nil
}

// Put writes a record and makes it the owner of its addresses. It replaces
// old, which may be nil.
func (s Store) Put(r, old *Record) error {
	if old != nil {
		dropped := slices.DeleteFunc(old.Addrs(), func(addr netip.Addr) bool { return slices.Contains(r.Owned(), addr) })
		if err := s.unclaim(r.Key(), dropped); err != nil {
			return err
		}
	}
	if err := s.Update(r); err != nil {
		return err
	}
	if err := s.claim(r.Key(), r.Owned()); err != nil || !r.Untagged() {
		return err
	}
	return s.NoteChain(r.Key().Chain(), r.Attachment)
}

// Update writes a record that gains no address.
func (s Store) Update(r *Record) error {
	r.Version = Version
	data, err := json.Marshal(r)
	if err != nil {
		return fmt.Errorf("encoding the record of %s: %w", r.Attachment, err)
	}
	if err := writeByRename(s.Path(r.Key()), append(data, '\n')); err != nil {
		return err
	}
	s.listing.put(r)
	return nil
}

// inDir runs create, making dir first if that turns out to be missing.
func inDir(dir string, create func() error) error {
	err := create()
	if errors.Is(err, os.ErrNotExist) {
		if err = os.MkdirAll(dir, 0o700); err == nil {
			err = create()
		}
	}
	return err
}

// writeByRename uses a fixed temporary name, so that DEL can find what a kill left.
func writeByRename(path string, data []byte) error {
	temp := path + tempSuffix
	err := inDir(filepath.Dir(path), func() error { return os.WriteFile(temp, data, 0o600) })
	// ext4 writes a file out when it is renamed over another, but not on an exchange.
	if err == nil && unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) != nil {
		if err = unix.Rename(temp, path); err == nil {
			return nil
		}
		err = &os.PathError{Op: "rename", Path: temp, Err: err}
	}
	_ = unix.Unlink(temp)
	return err
}

func removeFile(path string) error {
	// On a read-only disk even removing what is not there would fail.
	if _, err := os.Lstat(path); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return os.Remove(path)
}

// Removal is an attachment that is to go, and every address that it may own.
type Removal struct {
	Key   names.Key
	Addrs []netip.Addr
	// Swept is its record, if it goes with no DEL, so that its ID may be back already.
	Swept *Record
}

// Remove comes after the rules are gone: a kill must leave a trail.
func (s Store) Remove(all ...Removal) error {
	errs := []error{s.editMapping(func(m Mapping) {
		for _, gone := range all {
			delete(m, gone.Key.Chain())
		}
	})}
	for _, gone := range all {
		path := s.Path(gone.Key)
		errs = append(errs, s.unclaim(gone.Key, gone.Addrs), s.forgetCallsOf(gone), removeFile(path+tempSuffix))
		if err := removeFile(path); err != nil {
			errs = append(errs, err)
			continue
		}
		s.listing.drop(gone.Key)
	}
	return errors.Join(errs...)
}

// Tidy removes what a killed writer or a deleted record left behind.
func (s Store) Tidy() error {
	errs := []error{removeFile(s.mappingPath() + tempSuffix), removeFile(s.portsPath() + tempSuffix), s.tidyIndex(), s.tidyCalls()}
	files, _ := os.ReadDir(s.recordDir())
	for _, file := range files {
		if strings.HasSuffix(file.Name(), tempSuffix) {
			errs = append(errs, removeFile(filepath.Join(s.recordDir(), file.Name())))
		}
	}
	return errors.Join(errs...)
}
