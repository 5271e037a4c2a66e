package revisions

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	"ip-masq/pkg/internal/input/config"
)

// A file is a line that names its format, a body, and a checksum. Files are not
// synced, so a power cut may leave one short or full of zeros.
const (
	magic          = "ip-masq policy "
	formatVersion  = "2"
	header         = magic + formatVersion + "\n"
	releasedHeader = magic + "1\n"
)

// ErrTorn is returned for a stored revision that is not whole.
var ErrTorn = errors.New("it is damaged; ip-masq sync writes it again")

func seal(data []byte) []byte {
	sum := sha256.Sum256(data)
	return append(data, sum[:]...)
}

// unseal returns the body of a whole file that starts with head.
func unseal(data, head []byte) (body []byte, ok bool) {
	end := len(data) - sha256.Size
	if end < len(head) || !bytes.HasPrefix(data, head) || sha256.Sum256(data[:end]) != [sha256.Size]byte(data[end:]) {
		return nil, false
	}
	return data[len(head):end], true
}

// stored is the body of format 2. It knows no key, so a new one does not change it.
type stored struct {
	// Parser is the config.ParserRevision that first read these bytes.
	Parser  int    `json:"parser"`
	Entry   []byte `json:"entry"`
	Wrapped bool   `json:"wrapped,omitempty"`
	texts
}

func (r *Revision) encode() []byte {
	body, _ := json.Marshal(stored{config.ParserRevision, r.Entry, r.Wrapped, *r.texts}) // bytes and strings always encode
	return seal(append([]byte(header), body...))
}

func decode(data []byte) (*Revision, error) {
	if body, ok := unseal(data, []byte(releasedHeader)); ok {
		return decodeReleased(body)
	}
	var s stored
	if body, ok := unseal(data, []byte(header)); ok && json.Unmarshal(body, &s) == nil {
		return parse(s.Entry, s.Wrapped, &s.texts)
	}
	firstLine, _, whole := bytes.Cut(data, []byte("\n"))
	version, ours := bytes.CutPrefix(firstLine, []byte(magic))
	if whole && ours && string(version) != formatVersion && string(version) != "1" {
		return nil, fmt.Errorf("it has format version %.10q and this ip-masq reads up to %q; use the version of ip-masq that wrote it", version, formatVersion)
	}
	return nil, ErrTorn
}
