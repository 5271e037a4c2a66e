// Package cnicache reads libcni's notes of finished ADDs. libcni itself is not
// imported, because of what it would add to every container's start.
package cnicache

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"ip-masq/pkg/internal/base/names"
)

// Entry is one note.
type Entry struct {
	ContainerID    string                     `json:"containerId"`
	IfName         string                     `json:"ifName"`
	NetworkName    string                     `json:"networkName"`
	Config         []byte                     `json:"config"`
	CNIArgs        [][2]string                `json:"cniArgs"`
	CapabilityArgs map[string]json.RawMessage `json:"capabilityArgs"`
	Result         json.RawMessage            `json:"result"`
}

// Path returns where libcni writes an attachment's note, once its whole ADD is done.
func Path(dir string, a names.Attachment) string {
	return filepath.Join(dir, a.Network+"-"+a.ContainerID+"-"+a.IfName)
}

// Read returns the note in a file.
func Read(path string) (Entry, error) {
	var entry Entry
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &entry)
	}
	return entry, err
}

// Args returns the ADD's CNI_ARGS.
func (e Entry) Args() string {
	var args []string
	for _, pair := range e.CNIArgs {
		args = append(args, pair[0]+"="+pair[1])
	}
	return strings.Join(args, ";")
}
