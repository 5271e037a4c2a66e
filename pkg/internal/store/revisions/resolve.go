package revisions

import (
	"bytes"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/policy"
)

// Resolve returns the configuration that a new container of network gets now.
// It writes nothing. With wrapped, the defaults are the bridge wrapper's.
func (s Store) Resolve(network string, entry []byte, wrapped bool) (*Revision, error) {
	paths, err := config.EntryPaths(entry)
	if err != nil {
		return nil, err
	}
	var r *Revision
	files, fault := config.ReadFiles(paths)
	if fault == nil {
		r, fault = s.cachedOrParsed(entry, wrapped, textsOf(files))
	}
	if fault == nil && !slices.ContainsFunc(r.files.Files, isEmpty) {
		return r, nil
	}

	good, err := s.LastGood(network)
	if err != nil {
		return r, fault
	}
	if fault == nil {
		if fault = emptied(good.files.Files, r.files.Files); fault == nil {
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
func (s Store) withEntry(good *Revision, entry []byte, wrapped bool) (*Revision, error) {
	if good.Wrapped == wrapped && bytes.Equal(good.Entry, entry) {
		return good, nil
	}
	whole, err := s.readStored(good.ID)
	if err != nil {
		return nil, err
	}
	return s.cachedOrParsed(entry, wrapped, whole.texts)
}

func (s Store) cachedOrParsed(entry []byte, wrapped bool, t *texts) (*Revision, error) {
	id := revisionID(entry, wrapped, t.digest())
	if r := s.readCache(id); r != nil {
		r.texts = t
		return r, nil
	}
	r, err := parse(entry, wrapped, t)
	if err != nil {
		return nil, err
	}
	r.Fresh = true
	return r.named(id), nil
}

func isEmpty(file config.FileSummary) bool { return file.Empty }

// emptied reports a file that had content and has none: most likely it is being
// written, or its disk is full.
func emptied(before, now []config.FileSummary) error {
	for _, file := range now {
		if file.Empty && slices.Contains(before, config.FileSummary{Name: file.Name}) {
			return &config.Error{
				Origin: policy.Origin{File: file.Name}, Code: types.ErrInvalidNetworkConfig,
				Message: "the file is suddenly empty", Remedy: "restore it; to drop its settings, delete it or write {} in it",
			}
		}
	}
	return nil
}
