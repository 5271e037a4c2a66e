package config

import (
	"ip-masq/pkg/internal/input/config/document"
	"ip-masq/pkg/policy"
)

// LoadEntry reads our entry where it stands in a file, and the policy files
// that it names. Unlike those that came through a runtime, its settings know their lines.
func LoadEntry(start policy.Origin, entry []byte) (*Settings, []Warning, error) {
	fromEntry, err := parseEntryAt(document.Position{File: start.File, Offset: start.Line - 1}, entry)
	if err != nil {
		return nil, nil, err
	}
	files, err := ReadFiles(fromEntry.ConfigPaths.Or([]string{DefaultConfigPath}))
	if err != nil {
		return nil, nil, err
	}
	fromFiles, err := ParseFiles(files)
	if err != nil {
		return nil, nil, err
	}
	if err := CheckTogether(fromEntry, fromFiles); err != nil {
		return nil, nil, err
	}
	settings, warnings := Merge(fromEntry, fromFiles, false)
	return settings, warnings, nil
}
