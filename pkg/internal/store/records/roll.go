package records

import (
	"net/netip"
	"os"
	"strings"
	"sync"

	"github.com/tidwall/gjson"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/links"
)

// Roll returns the record of each address, with only the fields that tell whose
// it is and whether that one lives, in a fraction of All's time. It is false
// if there is anything unusual among the files, which All would explain.
func (s Store) Roll() (map[netip.Addr]*Record, bool) {
	dir, err := os.Open(s.recordDir())
	if err != nil {
		return nil, false
	}
	defer func() { _ = dir.Close() }()
	files, err := dir.Readdirnames(0)
	if err != nil {
		return nil, false
	}
	roll := make(map[netip.Addr]*Record, len(files))
	for i, r := range skimAll(dir, files) {
		if !strings.HasSuffix(files[i], recordSuffix) || r.Version != Version || len(r.Addresses) == 0 {
			return nil, false
		}
		for _, addr := range r.Addrs() {
			if roll[addr] != nil && !r.Follows && !roll[addr].Follows {
				return nil, false
			}
			if roll[addr] == nil || r.Dead || roll[addr].Follows && !roll[addr].Dead {
				roll[addr] = r
			}
		}
	}
	// A record that was deleted by hand has left its rules, and its place in the index.
	indexed, err := os.ReadDir(s.indexDir())
	for _, link := range indexed {
		if addr, _ := netip.ParseAddr(link.Name()); roll[addr] == nil {
			return nil, false
		}
	}
	return roll, err == nil
}

func skimAll(dir *os.File, files []string) []*Record {
	// A longer record is cut, and so counts as unusual.
	const longest, filesPerReader = 64 << 10, 250
	all := make([]*Record, len(files))
	var readers sync.WaitGroup
	for first := 0; first < len(files); first += filesPerReader {
		readers.Go(func() {
			buffer := make([]byte, longest)
			for i := first; i < min(first+filesPerReader, len(files)); i++ {
				all[i] = skim(readAt(dir, files[i], buffer))
			}
		})
	}
	readers.Wait()
	return all
}

// readAt makes three system calls, which is fewer than os.ReadFile.
func readAt(dir *os.File, name string, buffer []byte) []byte {
	fd, err := unix.Openat(int(dir.Fd()), name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	n, _ := unix.Read(fd, buffer)
	_ = unix.Close(fd)
	return buffer[:max(n, 0)]
}

// skim gives the zero Record for a damaged one.
func skim(data []byte) *Record {
	var r Record
	if !gjson.ValidBytes(data) {
		return &r
	}
	gjson.ParseBytes(data).ForEach(func(key, value gjson.Result) bool {
		switch key.Str {
		case "version":
			r.Version = int(value.Int())
		case "network":
			r.Network = value.Str
		case "containerID":
			r.ContainerID = value.Str
		case "bootID":
			r.BootID = value.Str
		case "netns":
			r.NetNS = value.Uint()
		case "dead":
			r.Dead = value.Bool()
		case "follows":
			r.Follows = value.Bool()
		case "hostPorts":
			r.HostPorts = value.Bool()
		case "wrapped":
			r.Wrapped = value.Bool()
		case "hostLink":
			r.HostLink = links.Link{Name: value.Get("name").Str, Index: uint32(value.Get("index").Uint())}
		case "addresses":
			for _, item := range value.Array() {
				prefix, _ := netip.ParsePrefix(item.Str)
				r.Addresses = append(r.Addresses, prefix)
			}
		}
		return true
	})
	return &r
}
