package revisions

import (
	"bytes"
	"slices"

	"ip-masq/pkg/internal/input/config"
)

// Current returns the configuration that a new container of network gets now.
// It writes nothing. With wrapped, the defaults are the bridge wrapper's.
func (s *Store) Current(network string, entry []byte, wrapped bool) (*Revision, error) {
	paths, err := config.EntryPaths(entry)
	if err != nil {
		return nil, err
	}
	var r *Revision
	files, fault := config.ReadFiles(paths)
	if fault == nil {
		r, fault = s.cachedOrParsed(entry, wrapped, textsOf(files))
	}
	if fault == nil && !slices.ContainsFunc(r.files.Files, config.FileSummary.MayBeBadEdit) {
		return r, nil
	}

	good, err := s.LastGood(network)
	if err != nil {
		return r, fault
	}
	if fault == nil {
		if fault = config.CheckEdit(good.files.Files, r.files.Files); fault == nil {
			return r, nil
		}
	}
	// This fails too if the fault is the entry's own.
	r, err = s.withEntry(good, entry, wrapped)
	if err != nil {
		return nil, fault
	}
	faulty := *r
	faulty.Fault = fault
	return &faulty, nil
}

// withEntry returns the revision of an entry and of good's files.
func (s *Store) withEntry(good *Revision, entry []byte, wrapped bool) (*Revision, error) {
	if good.Wrapped == wrapped && bytes.Equal(good.Entry, entry) {
		return good, nil
	}
	whole, err := s.readStored(good.ID)
	if err != nil {
		return nil, err
	}
	return s.cachedOrParsed(entry, wrapped, whole.texts)
}

func (s *Store) cachedOrParsed(entry []byte, wrapped bool, t *texts) (*Revision, error) {
	id := revisionID(entry, wrapped, t.digest())
	// Lists are flattened once for each copy of them, so keep to one.
	r := s.loaded[id]
	if r == nil {
		r = s.readCache(id)
	}
	if r != nil {
		r.texts = t
		return r, nil
	}
	r, err := parse(entry, wrapped, t)
	if err != nil {
		return nil, err
	}
	r.Fresh, s.loaded[id] = true, r.named(id)
	return r, nil
}
