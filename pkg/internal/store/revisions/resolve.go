package revisions

import (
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
		r, fault = s.loadOrParse(entry, wrapped, digestFiles(files), func() (*config.Source, error) { return config.ParseFiles(files) })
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
	r, err = s.loadOrParse(entry, wrapped, good.filesDigest, func() (*config.Source, error) { return &good.files, nil })
	if err != nil {
		return nil, fault
	}
	r.Fault = fault
	return r, nil
}

func (s Store) loadOrParse(entry []byte, wrapped bool, filesDigest []byte, parseFiles func() (*config.Source, error)) (*Revision, error) {
	id := revisionID(entry, wrapped, filesDigest)
	if stored, err := s.Load(id); err == nil {
		return stored, nil
	}
	fromEntry, err := config.ParseEntry(entry)
	if err != nil {
		return nil, err
	}
	fromFiles, err := parseFiles()
	if err != nil {
		return nil, err
	}
	if err := config.CheckTogether(fromEntry, fromFiles); err != nil {
		return nil, err
	}
	r := &Revision{ID: id, Entry: entry, Wrapped: wrapped, Fresh: true, entry: *fromEntry, files: *fromFiles, filesDigest: filesDigest}
	r.Settings, r.Warnings = config.Merge(fromEntry, fromFiles, wrapped)
	return r, nil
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
