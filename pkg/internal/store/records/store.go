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

	"ip-masq/pkg/internal/base/atomicfile"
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

const recordSuffix = ".json"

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
	if err := atomicfile.Write(s.Path(r.Key()), append(data, '\n')); err != nil {
		return err
	}
	s.listing.put(r)
	return nil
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
		errs = append(errs, s.unclaim(gone.Key, gone.Addrs), s.forgetCallsOf(gone), removeFile(path+atomicfile.TempSuffix))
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
	return errors.Join(
		removeFile(s.mappingPath()+atomicfile.TempSuffix), removeFile(s.portsPath()+atomicfile.TempSuffix),
		s.tidyIndex(), s.tidyCalls(), atomicfile.Tidy(s.recordDir()),
	)
}
