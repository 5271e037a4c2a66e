package records

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
)

func (s Store) indexDir() string { return filepath.Join(s.Dir, "addresses") }

func (s Store) indexPath(addr netip.Addr) string { return filepath.Join(s.indexDir(), addr.String()) }

// Claimant returns the attachment that last claimed addr, or "". The index is
// a hint that spares ADD reading every record: check it against the record.
func (s Store) Claimant(addr netip.Addr) names.Key {
	target, _ := os.Readlink(s.indexPath(addr))
	if key, ok := names.ParseKey(strings.TrimSuffix(filepath.Base(target), recordSuffix)); ok {
		return key
	}
	return ""
}

// claim points the index at an attachment.
func (s Store) claim(key names.Key, addrs []netip.Addr) error {
	for _, addr := range addrs {
		link := func() error { return os.Symlink("../attachments/"+string(key)+recordSuffix, s.indexPath(addr)) }
		err := link()
		if errors.Is(err, os.ErrNotExist) {
			if err = os.MkdirAll(s.indexDir(), 0o700); err == nil {
				err = link()
			}
		}
		if errors.Is(err, os.ErrExist) {
			if s.Claimant(addr) == key {
				continue
			}
			if err = os.Remove(s.indexPath(addr)); err == nil {
				err = link()
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// unclaim drops those of the addresses from the index that point at no other key.
func (s Store) unclaim(key names.Key, addrs []netip.Addr) error {
	var errs []error
	for _, addr := range addrs {
		if claimant := s.Claimant(addr); claimant == key || claimant == "" {
			errs = append(errs, removeFile(s.indexPath(addr)))
		}
	}
	return errors.Join(errs...)
}

// Owner returns the record, live or not, that has an address, or nil.
func (s Store) Owner(addr netip.Addr) (*Record, error) {
	key := s.Claimant(addr)
	if key == "" {
		return nil, nil
	}
	r, err := s.Load(key)
	if errors.Is(err, ErrCorrupt) || r != nil && !slices.Contains(r.Owned(), addr) {
		return nil, nil
	}
	return r, err
}

// Reindex fills a gap in the index. It is best effort, since that is only a hint.
func (s Store) Reindex(key names.Key, addr netip.Addr) {
	if s.Claimant(addr) == "" {
		_ = s.claim(key, []netip.Addr{addr})
	}
}

func (s Store) tidyIndex() error {
	var errs []error
	claims, _ := os.ReadDir(s.indexDir())
	for _, claim := range claims {
		path := filepath.Join(s.indexDir(), claim.Name())
		if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) || claim.Type() != os.ModeSymlink {
			errs = append(errs, removeFile(path))
		}
	}
	return errors.Join(errs...)
}
