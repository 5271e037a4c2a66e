// Package revisions keeps each version of a network's configuration that is in
// use, already parsed. That gives records something to refer to, spares the
// usual ADD the parsing, and provides the last good policy.
package revisions

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"

	"ip-masq/pkg/internal/input/config"
)

const (
	magic         = "ip-masq policy "
	formatVersion = "1"
	header        = magic + formatVersion + "\n"
	idBytes       = 16
)

// ErrTorn is returned for a stored revision that is not whole.
var ErrTorn = errors.New("it is damaged; ip-masq sync writes it again")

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
	// Fresh is set when the revision was parsed just now, not read from the store.
	Fresh bool

	entry, files config.Source
	filesDigest  []byte
	// storedSize is the size of the file that it was read from; 0 if none.
	storedSize int64
}

func digestFiles(files []config.File) []byte {
	digest := sha256.New()
	for _, file := range files {
		var c codec
		text(&c, &file.Name)
		flag(&c, &file.Missing)
		c.length(len(file.Data))
		digest.Write(c.data)
		digest.Write(file.Data)
	}
	return digest.Sum(nil)
}

func revisionID(entry []byte, wrapped bool, filesDigest []byte) string {
	c := codec{data: []byte(header)}
	c.length(config.ParserRevision)
	flag(&c, &wrapped)
	c.bytes(filesDigest)
	digest := sha256.New()
	digest.Write(c.data)
	digest.Write(entry)
	return hex.EncodeToString(digest.Sum(nil)[:idBytes])
}

func (r *Revision) walk(c *codec) {
	set(c, &r.Entry, c.bytes(r.Entry))
	flag(c, &r.Wrapped)
	set(c, &r.filesDigest, c.bytes(r.filesDigest))
	source(c, &r.entry)
	source(c, &r.files)
}

// encode ends the file with a checksum. Files are not synced, so a power cut
// may leave one short or full of zeros.
func (r *Revision) encode() []byte {
	c := codec{data: []byte(header)}
	r.walk(&c)
	sum := sha256.Sum256(c.data)
	return append(c.data, sum[:]...)
}

func decode(id string, data []byte) (*Revision, error) {
	firstLine, _, whole := bytes.Cut(data, []byte("\n"))
	if version, ours := bytes.CutPrefix(firstLine, []byte(magic)); whole && ours && string(version) != formatVersion {
		return nil, fmt.Errorf("it has format version %.10q and this ip-masq reads %q; use the version of ip-masq that wrote it", version, formatVersion)
	}
	end := len(data) - sha256.Size
	if end < len(header) || sha256.Sum256(data[:end]) != [sha256.Size]byte(data[end:]) {
		return nil, ErrTorn
	}
	r := &Revision{ID: id, storedSize: int64(len(data))}
	c := codec{data: data[len(header):end], reading: true}
	if r.walk(&c); c.short || len(c.data) > 0 {
		return nil, ErrTorn
	}
	r.Settings, r.Warnings = config.Merge(&r.entry, &r.files, r.Wrapped)
	return r, nil
}
