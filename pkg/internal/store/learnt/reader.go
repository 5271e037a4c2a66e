package learnt

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"

	"ip-masq/pkg/internal/base/names"
)

// Reader follows the files, and parses each line once. A file that cannot be read has no addresses.
type Reader struct {
	Store

	mutex sync.Mutex
	files map[names.Key]*followed
}

type followed struct {
	info os.FileInfo
	// last is the latest line read, which ends at offset.
	last    []byte
	offset  int64
	isNewer bool
	known   map[netip.Addr]Address
}

// All returns a file's addresses, those that were seen longest ago first.
func (r *Reader) All(key names.Key) []Address {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.SortedFunc(maps.Values(r.current(key)), func(a, b Address) int {
		return cmp.Or(cmp.Compare(a.Seen, b.Seen), a.Addr.Compare(b.Addr))
	})
}

// Count is the length of All. It keeps nothing in memory.
func (s Store) Count(key names.Key) int { return len((&Reader{Store: s}).current(key)) }

// NamesOf returns the names by which a container knows an address, with its own last.
func (r *Reader) NamesOf(key names.Key, addr netip.Addr) []string {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Concat(r.current(Shared)[addr].Names, r.current(key)[addr].Names)
}

func (r *Reader) current(key names.Key) map[netip.Addr]Address {
	info, err := os.Stat(r.path(key))
	if err != nil {
		delete(r.files, key)
		return nil
	}
	if r.files == nil {
		r.files = map[names.Key]*followed{}
	}
	f := r.files[key]
	if f == nil {
		f = &followed{}
		r.files[key] = f
	}
	if !os.SameFile(f.info, info) || f.info.Size() != info.Size() || !f.info.ModTime().Equal(info.ModTime()) {
		f.catchUp(r.path(key))
	}
	return f.known
}

func (f *followed) catchUp(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return
	}
	// A file that was replaced twice may have its old inode again.
	last := make([]byte, len(f.last))
	if _, err := file.ReadAt(last, f.offset-int64(len(last))); err != nil || !os.SameFile(f.info, info) || !bytes.Equal(last, f.last) {
		*f = followed{known: map[netip.Addr]Address{}}
	}
	f.info = info
	text, _ := io.ReadAll(io.NewSectionReader(file, f.offset, info.Size()-f.offset)) // what was read counts
	f.take(text)
}

// take skips a damaged line, and leaves an unfinished one for the next time.
func (f *followed) take(text []byte) {
	for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) {
		f.offset, f.last = f.offset+int64(len(line)), append(f.last[:0], line...)
		var said struct {
			Address
			Version int `json:"version"`
		}
		err := json.Unmarshal(line, &said)
		f.isNewer = f.isNewer || said.Version > version
		switch {
		case err != nil || f.isNewer || !said.Addr.IsGlobalUnicast() || said.Addr.Is4In6() || said.Addr.Zone() != "":
		case len(said.Names) == 0:
			delete(f.known, said.Addr)
		default:
			f.known[said.Addr] = said.Address
		}
	}
}
