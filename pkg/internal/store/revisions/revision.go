// Package revisions owns each network's policy: what it is now, the versions
// that running containers have, and the last one that was good.
//
// What is stored is the bytes that the user wrote. Beside them stands the
// parsed form, which spares the usual ADD the parsing and may be thrown away.
package revisions

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"

	"ip-masq/pkg/internal/input/config"
)

const idBytes = 16

// Revision is one network's conflist entry and policy files at one time.
type Revision struct {
	// ID is a digest of all that the revision was made from.
	ID       string
	Entry    []byte
	Wrapped  bool
	Settings *config.Settings
	Warnings []config.Warning
	// Fault is set when a policy file is bad or suddenly empty. The revision
	// then holds the files as they last were good.
	Fault error
	// Fresh is set when the revision is not in the store yet.
	Fresh bool

	entry, files config.Source
	filesDigest  []byte
	// texts is nil in one that was found by its ID, and so needs no storing.
	texts *texts
	// storedSize is the size that the cache gives for the stored file; 0 without a cache.
	storedSize int64
}

// SameInput reports whether both were made from the same bytes. Their IDs also
// differ if releases that read those bytes differently made them.
func (r *Revision) SameInput(other *Revision) bool {
	return r.Wrapped == other.Wrapped && bytes.Equal(r.Entry, other.Entry) && bytes.Equal(r.filesDigest, other.filesDigest)
}

// Values lists the merged settings, each with the place where it was written.
func (r *Revision) Values() []config.Value { return config.Values(&r.entry, &r.files, r.Wrapped) }

// texts is a network's policy files.
type texts struct {
	Files []storedFile `json:"files"`
	// Released holds a format 1 policy, where only that knows what the files said.
	Released []byte `json:"released,omitempty"`
}

type storedFile struct {
	Name    string `json:"name"`
	Data    []byte `json:"data"`
	Missing bool   `json:"missing,omitempty"`
}

func textsOf(files []config.File) *texts {
	t := &texts{Files: make([]storedFile, len(files))}
	for i, f := range files {
		t.Files[i] = storedFile{Name: f.Name, Data: f.Data, Missing: f.Missing}
	}
	return t
}

func (t *texts) digest() []byte {
	digest := sha256.New()
	for _, file := range t.Files {
		var c codec
		text(&c, &file.Name)
		flag(&c, &file.Missing)
		c.length(len(file.Data))
		digest.Write(c.data)
		digest.Write(file.Data)
	}
	digest.Write(t.Released)
	return digest.Sum(nil)
}

func (t *texts) parse() (*config.Source, error) {
	if t.Released != nil {
		r, err := decodeReleased(t.Released)
		if err != nil {
			return nil, err
		}
		return &r.files, nil
	}
	files := make([]config.File, len(t.Files))
	for i, f := range t.Files {
		files[i] = config.File{Name: f.Name, Data: f.Data, Missing: f.Missing}
	}
	return config.ParseFiles(files)
}

// revisionID keeps format 1's recipe, so that an unchanged policy keeps its name.
func revisionID(entry []byte, wrapped bool, filesDigest []byte) string {
	c := codec{data: []byte(releasedHeader)}
	c.length(config.ParserRevision)
	flag(&c, &wrapped)
	c.bytes(filesDigest)
	digest := sha256.New()
	digest.Write(c.data)
	digest.Write(entry)
	return hex.EncodeToString(digest.Sum(nil)[:idBytes])
}

// parse returns a revision that has no ID yet.
func parse(entry []byte, wrapped bool, t *texts) (*Revision, error) {
	fromEntry, err := config.ParseEntry(entry)
	if err != nil {
		return nil, err
	}
	fromFiles, err := t.parse()
	if err != nil {
		return nil, err
	}
	if err := config.CheckTogether(fromEntry, fromFiles); err != nil {
		return nil, err
	}
	return &Revision{Entry: entry, Wrapped: wrapped, entry: *fromEntry, files: *fromFiles, filesDigest: t.digest(), texts: t}, nil
}

// named completes a revision that was parsed or decoded.
func (r *Revision) named(id string) *Revision {
	r.ID = id
	r.Settings, r.Warnings = config.Merge(&r.entry, &r.files, r.Wrapped)
	return r
}
