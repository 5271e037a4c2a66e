package adopt

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"ip-masq/pkg/internal/base/names"
)

// cacheEntry is libcni's note of a finished ADD. libcni itself is not
// imported, because of what it would add to every container's start.
type cacheEntry struct {
	ContainerID    string                     `json:"containerId"`
	IfName         string                     `json:"ifName"`
	NetworkName    string                     `json:"networkName"`
	Config         []byte                     `json:"config"`
	CNIArgs        [][2]string                `json:"cniArgs"`
	CapabilityArgs map[string]json.RawMessage `json:"capabilityArgs"`
	Result         json.RawMessage            `json:"result"`
}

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
	text, err := os.ReadFile(path)
	if err != nil {
		return Container{}, err
	}
	var entry cacheEntry
	if err := json.Unmarshal(text, &entry); err != nil {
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
	var args []string
	for _, pair := range entry.CNIArgs {
		args = append(args, pair[0]+"="+pair[1])
	}
	var started time.Time
	if info, err := os.Stat(path); err == nil {
		started = info.ModTime()
	}
	return Container{
		Attachment:     names.Attachment{Network: entry.NetworkName, ContainerID: entry.ContainerID, IfName: entry.IfName},
		result:         result,
		cniArgs:        strings.Join(args, ";"),
		capabilityArgs: entry.CapabilityArgs,
		StartedWith:    string(entry.Config),
		started:        started,
	}, nil
}
