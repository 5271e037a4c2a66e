package facts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/input/config"
)

// RangeStore holds the versions of the cluster's ranges. Today's are ip-masq-kube's, and move on
// at any time. Containers' rules follow a copy of them, the ranges in force, which only a sync
// replaces. A record of 0.2.0 names a copy of its own, until its first sync.
//
// It remembers one version of each file, and is not for concurrent use.
type RangeStore struct {
	store Store

	today      *config.ClusterRanges
	todaysText []byte
	todaysFile os.FileInfo
	copies     map[string]rangesCopy
}

type rangesCopy struct {
	ranges *config.ClusterRanges
	file   os.FileInfo
}

// Ranges touches nothing.
func (s Store) Ranges() *RangeStore { return &RangeStore{store: s, copies: map[string]rangesCopy{}} }

// Cluster returns where today's ranges come from.
func (s *RangeStore) Cluster() Cluster { return s.store.Cluster() }

func (s *RangeStore) folder() string { return filepath.Join(s.store.Dir, "ranges") }

func (s *RangeStore) path(id string) string { return filepath.Join(s.folder(), id) }

func isSameVersion(a, b os.FileInfo) bool {
	return a != nil && b != nil && os.SameFile(a, b) && a.ModTime().Equal(b.ModTime()) && a.Size() == b.Size()
}

// TodaysRanges returns nil if the cluster's ranges are not known.
func (s *RangeStore) TodaysRanges() (*config.ClusterRanges, error) {
	file, _ := os.Stat(s.Cluster().RangesPath()) // the reading tells of an error
	if isSameVersion(file, s.todaysFile) {
		return s.today, nil
	}
	read, err := s.Cluster().Ranges()
	if read == nil {
		return nil, err
	}
	s.today, s.todaysText, s.todaysFile = read.forPolicies(), read.Text, file
	return s.today, nil
}

// TodaysRangesAre reports whether they have an ID, which is "" while they are not known.
// It parses nothing if they do.
func (s *RangeStore) TodaysRangesAre(id string) bool {
	file, _ := os.Stat(s.Cluster().RangesPath())
	if !isSameVersion(file, s.todaysFile) {
		if text, err := os.ReadFile(s.Cluster().RangesPath()); err == nil && rangesID(text) == id {
			return true
		}
	}
	today, _ := s.TodaysRanges()
	return today == nil && id == "" || today != nil && today.ID == id
}

func (r *Ranges) forPolicies() *config.ClusterRanges {
	return &config.ClusterRanges{ID: r.ID, Pods: r.Pods, Nodes: r.Nodes}
}

// copyOf returns nil if there is no such copy. The file is read only once its ranges are
// needed, which in the usual ADD they never are. If it is damaged, today's stand in for it.
func (s *RangeStore) copyOf(id string) *config.ClusterRanges {
	file, err := os.Stat(s.path(id))
	if err != nil {
		delete(s.copies, id)
		return nil
	}
	if isSameVersion(file, s.copies[id].file) {
		return s.copies[id].ranges
	}
	ranges := config.LazyRanges(func() *config.ClusterRanges {
		if read, _ := readRanges(s.path(id)); read != nil {
			return read.forPolicies()
		}
		if today, _ := s.TodaysRanges(); today != nil {
			return &config.ClusterRanges{Pods: today.Pods, Nodes: today.Nodes}
		}
		return nil
	})
	s.copies[id] = rangesCopy{ranges, file}
	return ranges
}

// RangesKnown reports whether a container can be given ranges, and if not, why today's cannot be read.
func (s *RangeStore) RangesKnown() (bool, error) {
	if s.copyOf(config.RangesInForce) != nil {
		return true, nil
	}
	today, err := s.TodaysRanges()
	return today != nil, err
}

// WithRanges fills in the ranges that a container names. Where there is no copy, they are today's.
func (s *RangeStore) WithRanges(c config.Container) config.Container {
	if c.Ranges != nil && c.Ranges.Pinned {
		return c
	}
	c.Ranges = nil
	if c.RangesID == "" || !filepath.IsLocal(c.RangesID) {
		return c
	}
	c.Ranges = s.copyOf(c.RangesID)
	if c.Ranges == nil {
		c.Ranges, _ = s.TodaysRanges() // sync and doctor say if they are not known
	}
	return c
}

// NewerRanges returns today's if they are known, and not those in force.
func (s *RangeStore) NewerRanges() *config.ClusterRanges {
	today, _ := s.TodaysRanges() // doctor says if they cannot be read
	if inForce := s.copyOf(config.RangesInForce); today == nil || inForce != nil && inForce.Loaded().ID == today.ID {
		return nil
	}
	return today
}

// RangesOutdated reports whether a sync would give a container that has the ranges in force other ones.
func (s *RangeStore) RangesOutdated(c config.Container) bool {
	return c.RangesID == config.RangesInForce && s.NewerRanges() != nil
}

// PutRanges comes before a container's record is stored. If it is the first to have the ranges, it puts today's in force.
func (s *RangeStore) PutRanges(c config.Container) error {
	if c.RangesID != config.RangesInForce || c.Ranges == nil || s.copyOf(config.RangesInForce) != nil {
		return nil
	}
	return s.PutTodaysRanges()
}

// PutTodaysRanges puts in force what TodaysRanges last returned.
func (s *RangeStore) PutTodaysRanges() error {
	if s.today == nil {
		return nil
	}
	path := s.path(config.RangesInForce)
	if err := atomicfile.Write(path, s.todaysText); err != nil {
		return fmt.Errorf("storing the cluster's ranges: %w", err)
	}
	file, _ := os.Stat(path) // without it, they are read again
	s.copies[config.RangesInForce] = rangesCopy{s.today, file}
	return nil
}

// ForgetRangesInForce is for a node on which no container has them.
func (s *RangeStore) ForgetRangesInForce() error {
	if s.copyOf(config.RangesInForce) == nil {
		return nil
	}
	return os.Remove(s.path(config.RangesInForce))
}

// PruneRanges removes every copy but those with some IDs.
func (s *RangeStore) PruneRanges(inUse []string) error {
	copies, err := os.ReadDir(s.folder())
	err = ignoreMissing(err)
	for _, file := range copies {
		if !slices.Contains(inUse, file.Name()) {
			err = errors.Join(err, os.Remove(s.path(file.Name())))
		}
	}
	if err != nil {
		return fmt.Errorf("removing unused copies of the cluster's ranges: %w", err)
	}
	return nil
}
