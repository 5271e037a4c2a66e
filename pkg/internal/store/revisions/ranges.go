package revisions

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/cluster"
	"ip-masq/pkg/internal/store/records"
)

// A record names the cluster's ranges that its rules were made with. Their copy
// is kept as long as it does, since the cluster moves on.

// rangesVersion is one version of the cluster's ranges.
type rangesVersion struct {
	ranges *config.ClusterRanges
	// unsaved is the file's text, while there may be no good copy.
	unsaved []byte
}

// todaysRanges is the last look at the cluster's store.
type todaysRanges struct {
	stamp  string
	ranges *config.ClusterRanges
}

func (s *Store) rangesPath(id string) string { return filepath.Join(filepath.Dir(s.Dir), "ranges", id) }

// Cluster returns the store of the same dataDir.
func (s *Store) Cluster() cluster.Store { return cluster.Open(filepath.Dir(s.Dir)) }

// TodaysRanges returns nil if the cluster's ranges are not known.
func (s *Store) TodaysRanges() (*config.ClusterRanges, error) {
	stamp := s.Cluster().Stamp()
	if s.today.ranges != nil && s.today.stamp == stamp {
		return s.today.ranges, nil
	}
	read, err := s.Cluster().Ranges()
	if read == nil {
		return nil, err
	}
	version := s.remember(read)
	version.unsaved, s.today = read.Text, todaysRanges{stamp, version.ranges}
	return version.ranges, nil
}

func (s *Store) remember(read *cluster.Ranges) *rangesVersion {
	if s.ranges[read.ID] == nil {
		s.ranges[read.ID] = &rangesVersion{ranges: &config.ClusterRanges{ID: read.ID, Pods: read.Pods, Nodes: read.Nodes}}
	}
	return s.ranges[read.ID]
}

// PutRanges keeps a copy of the ranges that a container is given, if it has any.
func (s *Store) PutRanges(c config.Container) error {
	version := s.ranges[c.RangesID]
	if version == nil || version.unsaved == nil {
		return nil
	}
	if info, err := os.Stat(s.rangesPath(c.RangesID)); err == nil && info.Size() == int64(len(version.unsaved)) {
		return nil
	}
	return s.write(s.rangesPath(c.RangesID), version.unsaved)
}

// WithRanges fills in the ranges that a stored container names. If their copy
// is lost, today's are the nearest thing to it.
func (s *Store) WithRanges(c config.Container) config.Container {
	if c.Ranges = nil; !validID(c.RangesID) {
		return c
	}
	if version := s.ranges[c.RangesID]; version != nil {
		c.Ranges = version.ranges
	} else if read, _ := cluster.ReadRanges(s.rangesPath(c.RangesID)); read != nil && read.ID == c.RangesID {
		c.Ranges = s.remember(read).ranges
	} else {
		c.Ranges, _ = s.TodaysRanges() // sync and doctor say if they are not known
	}
	return c
}

func (s *Store) pruneRanges(all []*records.Record) error {
	copies, err := os.ReadDir(s.rangesPath(""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	inUse := map[string]bool{}
	for _, r := range all {
		inUse[r.Container.RangesID] = true
	}
	for _, file := range copies {
		if validID(file.Name()) && !inUse[file.Name()] {
			err = errors.Join(err, os.Remove(s.rangesPath(file.Name())))
		}
	}
	if err != nil {
		return fmt.Errorf("removing unused copies of the cluster's ranges: %w", err)
	}
	return nil
}
