package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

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

// SaveMapping writes the mapping file, or removes it if it would be empty.
func (s Store) SaveMapping(m Mapping) error {
	if len(m) == 0 {
		return errors.Join(removeFile(s.mappingPath()+tempSuffix), removeFile(s.mappingPath()))
	}
	data, err := json.MarshalIndent(mappingFile{Version, m}, "", " ")
	if err != nil {
		return fmt.Errorf("encoding the mapping file: %w", err)
	}
	return writeByRename(s.mappingPath(), append(data, '\n'))
}
