package revisions

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/learnt"
	"ip-masq/pkg/internal/store/records"
)

const (
	revisionSuffix, cacheSuffix = ".policy", ".cache"
	// A network's file holds the ID of its last good revision, a space, and
	// its name.
	networkSuffix = ".network"
)

// NodeNetwork stands for the network of a gateway that has no conflist. CNI allows no such name.
const NodeNetwork = "(node)"

// Store is the folder of revisions. Methods that write need the node's lock.
// It is not for concurrent use.
type Store struct {
	Dir string
	// loaded holds revisions by ID, which is a digest, so none goes stale.
	loaded map[string]*Revision
	// RangeStore has what the names in a policy stand for.
	*facts.RangeStore
	// Learnt has the addresses that its hosts stand for.
	Learnt *learnt.Reader
}

// Open returns the store in a dataDir. It touches nothing.
func Open(dataDir string) *Store {
	return &Store{
		Dir: filepath.Join(dataDir, "policies"), loaded: map[string]*Revision{}, RangeStore: facts.Store{Dir: dataDir}.Ranges(),
		Learnt: &learnt.Reader{Store: learnt.Store{Dir: dataDir}},
	}
}

func (s *Store) revisionPath(id string) string { return filepath.Join(s.Dir, id+revisionSuffix) }

func (s *Store) cachePath(id string) string { return filepath.Join(s.Dir, id+cacheSuffix) }

func (s *Store) networkPath(network string) string {
	sum := sha256.Sum256([]byte(network))
	return filepath.Join(s.Dir, hex.EncodeToString(sum[:idBytes])+networkSuffix)
}

func validID(id string) bool {
	return len(id) == 2*idBytes && strings.Trim(id, "0123456789abcdef") == ""
}

// Get returns a stored revision. Its error wraps fs.ErrNotExist or ErrTorn
// where that is the cause.
func (s *Store) Get(id string) (*Revision, error) {
	if !validID(id) {
		return nil, fmt.Errorf("stored policy %.40q: %w", id, fs.ErrNotExist)
	}
	if r := s.loaded[id]; r != nil {
		return r, nil
	}
	if r := s.readCache(id); r != nil {
		return r, nil
	}
	r, err := s.readStored(id)
	if err == nil {
		r.texts, s.loaded[id] = nil, r
	}
	return r, err
}

func (s *Store) readCache(id string) *Revision {
	data, _ := os.ReadFile(s.cachePath(id)) // without it, the stored bytes are parsed
	if r := decodeCache(data); r != nil {
		s.loaded[id] = r.named(id)
		return r
	}
	return nil
}

func (s *Store) readStored(id string) (*Revision, error) {
	data, err := os.ReadFile(s.revisionPath(id))
	if err != nil {
		return nil, fmt.Errorf("reading a stored policy: %w", err)
	}
	r, err := decode(data)
	if err != nil {
		return nil, fmt.Errorf("stored policy %s: %w", s.revisionPath(id), err)
	}
	return r.named(id), nil
}

// LastGood returns the revision last marked good for network. Its error wraps
// fs.ErrNotExist if there is none.
func (s *Store) LastGood(network string) (*Revision, error) {
	mark, err := readMark(s.networkPath(network))
	if err != nil {
		return nil, fmt.Errorf("last good policy of network %q: %w", network, err)
	}
	return s.Get(mark.id)
}

// MarkGood stores r as network's last good revision.
func (s *Store) MarkGood(network string, r *Revision) error {
	if err := s.Put(r); err != nil {
		return err
	}
	if s.IsLastGood(network, r) {
		return nil
	}
	return s.write(s.networkPath(network), []byte(r.ID+" "+network+"\n"))
}

// IsLastGood reports whether network's mark is on r.
func (s *Store) IsLastGood(network string, r *Revision) bool {
	current, _ := readMark(s.networkPath(network))
	return current == mark{id: r.ID, network: network}
}

// Put stores r, unless it is there already.
func (s *Store) Put(r *Revision) error {
	if r.texts == nil {
		return nil
	}
	// It may have been pruned since it was read without the lock.
	if info, err := os.Stat(s.revisionPath(r.ID)); err == nil && r.storedSize != 0 && info.Size() == r.storedSize {
		return nil
	}
	data := r.encode()
	if err := s.write(s.revisionPath(r.ID), data); err != nil {
		return err
	}
	r.storedSize = int64(len(data))
	return s.write(s.cachePath(r.ID), r.encodeCache())
}

func (s *Store) write(path string, data []byte) error {
	if err := atomicfile.Write(path, data); err != nil {
		return fmt.Errorf("storing the policy: %w", err)
	}
	return nil
}

// Networks returns, in order, the networks that have a last good revision.
func (s *Store) Networks() ([]string, error) {
	marks, _, err := s.list()
	var networks []string
	for _, m := range marks {
		networks = append(networks, m.network)
	}
	slices.Sort(networks)
	return networks, err
}

// Forget drops a network's last good policy.
func (s *Store) Forget(network string) error {
	if err := os.Remove(s.networkPath(network)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("forgetting network %q: %w", network, err)
	}
	return nil
}

// Expire forgets each network that has not been among those in use for a month.
// Until then a conflist that we cannot see may start a container on its last good policy.
func (s *Store) Expire(inUse []string) error {
	const day, month = 24 * time.Hour, 30 * 24 * time.Hour
	networks, err := s.Networks()
	errs := []error{err}
	for _, network := range networks {
		info, err := os.Stat(s.networkPath(network))
		switch used := slices.Contains(inUse, network); {
		case err != nil:
		case used && time.Since(info.ModTime()) > day:
			errs = append(errs, os.Chtimes(s.networkPath(network), time.Time{}, time.Now()))
		case !used && time.Since(info.ModTime()) > month:
			errs = append(errs, s.Forget(network))
		}
	}
	return errors.Join(errs...)
}

// Prune removes the revisions that are neither in use nor a network's last good.
func (s *Store) Prune(all []*records.Record) error {
	marks, ids, err := s.list()
	if err != nil {
		return err
	}
	inUse := map[string]bool{}
	var ranges []string
	for _, r := range all {
		inUse[r.Revision] = true
		ranges = append(ranges, r.Container.RangesID)
	}
	for _, id := range ids {
		if inUse[id] || slices.ContainsFunc(marks, func(m mark) bool { return m.id == id }) {
			continue
		}
		for _, path := range []string{s.cachePath(id), s.revisionPath(id)} {
			if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("removing an unused policy: %w", err)
			}
		}
	}
	return errors.Join(atomicfile.Tidy(s.Dir), s.PruneRanges(ranges))
}

// mark says which revision is a network's last good one.
type mark struct{ id, network string }

func readMark(path string) (mark, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return mark{}, err
	}
	line, whole := strings.CutSuffix(string(data), "\n")
	id, network, _ := strings.Cut(line, " ")
	if !whole || !validID(id) {
		return mark{}, fmt.Errorf("%s: %w", path, ErrTorn)
	}
	return mark{id: id, network: network}, nil
}

func (s *Store) list() (marks []mark, ids []string, err error) {
	entries, err := os.ReadDir(s.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("listing stored policies: %w", err)
	}
	for _, entry := range entries {
		if suffix := filepath.Ext(entry.Name()); suffix == revisionSuffix || suffix == cacheSuffix {
			ids = append(ids, strings.TrimSuffix(entry.Name(), suffix))
		} else if strings.HasSuffix(entry.Name(), networkSuffix) {
			switch m, err := readMark(filepath.Join(s.Dir, entry.Name())); {
			case err == nil:
				marks = append(marks, m)
			case !errors.Is(err, ErrTorn) && !errors.Is(err, fs.ErrNotExist):
				return nil, nil, fmt.Errorf("listing stored policies: %w", err)
			}
		}
	}
	return marks, ids, nil
}
