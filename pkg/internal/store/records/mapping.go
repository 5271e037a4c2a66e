package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
)

// Mapping says whose each iptables chain is, where no comment can.
type Mapping map[string]names.Attachment

type mappingFile struct {
	Version int     `json:"version"`
	Chains  Mapping `json:"chains"`
}

func (s Store) mappingPath() string { return filepath.Join(s.Dir, "mapping.json") }

// Mapping reads the mapping file. The result is never nil.
func (s Store) Mapping() (Mapping, error) {
	data, err := os.ReadFile(s.mappingPath())
	if errors.Is(err, os.ErrNotExist) {
		return Mapping{}, nil
	}
	if err != nil {
		return Mapping{}, fmt.Errorf("reading the mapping file: %w", err)
	}
	var file mappingFile
	if json.Unmarshal(data, &file) != nil || file.Version != Version || file.Chains == nil {
		return Mapping{}, fmt.Errorf("mapping file %s %w", s.mappingPath(), versionOf(data))
	}
	return file.Chains, nil
}

// saveMapping writes the mapping file, or removes it if it would be empty.
func (s Store) saveMapping(m Mapping) error {
	if len(m) == 0 {
		return errors.Join(removeFile(s.mappingPath()+atomicfile.TempSuffix), removeFile(s.mappingPath()))
	}
	data, err := json.MarshalIndent(mappingFile{Version, m}, "", " ")
	if err != nil {
		return fmt.Errorf("encoding the mapping file: %w", err)
	}
	return atomicfile.Write(s.mappingPath(), append(data, '\n'))
}

// NoteChain records whose a chain is, or with the zero Attachment that it is gone.
func (s Store) NoteChain(chain string, owner names.Attachment) error {
	return s.editMapping(func(m Mapping) {
		m[chain] = owner
		if owner == (names.Attachment{}) {
			delete(m, chain)
		}
	})
}

// Remap brings the mapping file into line with all the records. Of the other
// chains it keeps those that are needed.
func (s Store) Remap(all []*Record, needed func(chain string, owner names.Attachment) bool) error {
	return s.editMapping(func(m Mapping) {
		maps.DeleteFunc(m, func(chain string, owner names.Attachment) bool { return !needed(chain, owner) })
		m.follow(all)
	})
}

func (m Mapping) follow(all []*Record) {
	for _, r := range all {
		if r.Untagged() {
			m[r.Key().Chain()] = r.Attachment
		} else if len(m) > 0 {
			delete(m, r.Key().Chain())
		}
	}
}

// editMapping makes a lost or damaged file again from the records, and leaves a newer one alone.
func (s Store) editMapping(edit func(Mapping)) error {
	before, err := s.Mapping()
	switch {
	case errors.Is(err, ErrNewer):
		s.warn("not updating the mapping file", err)
		return nil
	case errors.Is(err, ErrCorrupt):
		s.warn("making the mapping file again from the records", err)
	case err != nil:
		return err
	}
	after := maps.Clone(before)
	edit(after)
	if len(before) == 0 && (err != nil || len(after) > 0) {
		all, _, _ := s.All()
		after.follow(all)
		edit(after)
	}
	if err == nil && maps.Equal(before, after) {
		return nil
	}
	return s.saveMapping(after)
}

func (s Store) warn(message string, err error) {
	if s.Log != nil {
		s.Log.Warn(message, "error", err)
	}
}
