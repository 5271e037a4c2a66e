package adopt

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/cnicache"
)

// ReadCache returns the containers that libcni remembers, dead ones too, newest first.
func ReadCache(dir string) ([]Container, error) {
	files, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var containers []Container
	for _, file := range files {
		// A file that is torn, in an older format or just deleted leaves its
		// container to be found by its lease.
		if c, err := readCacheEntry(filepath.Join(dir, file.Name())); err == nil {
			containers = append(containers, c)
		}
	}
	slices.SortStableFunc(containers, func(a, b Container) int { return b.started.Compare(a.started) })
	return containers, err
}

func readCacheEntry(path string) (Container, error) {
	entry, err := cnicache.Read(path)
	if err != nil {
		return Container{}, err
	}
	versioned, err := create.CreateFromBytes(entry.Result)
	if err != nil {
		return Container{}, err
	}
	result, err := types100.NewResultFromResult(versioned)
	if err != nil {
		return Container{}, err
	}
	var started time.Time
	if info, err := os.Stat(path); err == nil {
		started = info.ModTime()
	}
	return Container{
		Attachment:     names.Attachment{Network: entry.NetworkName, ContainerID: entry.ContainerID, IfName: entry.IfName},
		result:         result,
		cniArgs:        entry.Args(),
		capabilityArgs: entry.CapabilityArgs,
		StartedWith:    string(entry.Config),
		started:        started,
	}, nil
}
