package config

import (
	"ip-masq/pkg/internal/input/config/document"
)

// ParseEntry reads a Call's Entry.
func ParseEntry(entry []byte) (*Source, error) {
	return parseEntryAt(document.Position{File: ConflistOrigin, Pinned: true}, entry)
}

func parseEntryAt(position document.Position, entry []byte) (*Source, error) {
	r := reader{Position: position, inConflist: true}
	if r.source.Bytes = len(entry); len(entry) > MaxBytes {
		return nil, tooLarge(r.Line(0))
	}
	trees, err := r.parse(entry)
	if err != nil {
		return nil, err
	}
	for _, tree := range trees {
		if err := r.readSettings(tree); err != nil {
			return nil, err
		}
	}
	r.source.Engine = string(entry) == engineEntry
	return r.finish()
}

// ParseFiles reads policy files, each laid over those before it.
func ParseFiles(files []File) (*Source, error) {
	var r reader
	for _, file := range files {
		r.Position = document.Position{File: file.Name}
		if file.Missing {
			r.warn(r.Line(0), "named in configPaths, but does not exist")
		} else if err := r.readFile(file.Data); err != nil {
			return nil, err
		}
	}
	// No entry can undo this: its snat adds to the files', and their toPorts win.
	if err := checkSize(&Source{}, &r.source); err != nil {
		return nil, err
	}
	return r.finish()
}

func (r *reader) finish() (*Source, error) {
	if err := checkDisjoint(r.source.Lists); err != nil {
		return nil, err
	}
	return &r.source, nil
}

// text charges a file to the limit and decodes it.
func (r *reader) text(data []byte) ([]byte, error) {
	if r.source.Bytes += len(data); r.source.Bytes > MaxBytes {
		return nil, tooLarge(r.Line(0))
	}
	text, err := document.Decode(data)
	if err != nil {
		return nil, invalid(r.Line(0), "not text: "+err.Error(), "save it as UTF-8")
	}
	return text, nil
}

func (r *reader) readFile(data []byte) error {
	text, err := r.text(data)
	if err != nil {
		return err
	}
	trees, err := r.parse(text)
	if err != nil {
		return err
	}
	held := blank
	for _, tree := range trees {
		inDocument, err := r.readDocument(tree, 0)
		if err != nil {
			return err
		}
		held = max(held, inDocument)
	}
	held, err = r.readDoubtful(held)
	if err != nil {
		return err
	}
	switch held {
	case foreign:
		return invalid(r.Line(0), "no ConfigMap here has a policy", "check that its kind is ConfigMap; "+policyKeysAre)
	case blank, blankPolicy:
		r.warn(r.Line(0), "the file is empty; write {} for a policy with no settings")
	}
	r.source.Files = append(r.source.Files, FileSummary{Name: r.File, Empty: held != settings, Keys: r.takeKeys()})
	return nil
}
