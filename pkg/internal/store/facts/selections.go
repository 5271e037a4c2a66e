package facts

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/rules/egress"
)

// Each holds a file for each selector.
const selectedFolder, selectorWishFolder = "selected", "selectors-wanted"

// SelectedNode is a Node that a gateway's nodeSelector matches.
type SelectedNode struct {
	Name string `json:"name"`
	// Address is its first IPv4 InternalIP.
	Address  netip.Addr `json:"address"`
	Cordoned bool       `json:"cordoned,omitempty"`
}

// Selection is what one selector matches.
type Selection struct {
	// Nodes holds the first by name, as many as any gateway can have, and Count counts them all.
	Nodes []SelectedNode `json:"nodes"`
	Count int            `json:"count"`
	// ID is a digest of the file that it was read from.
	ID string `json:"-"`
}

type selectionFile struct {
	Version int `json:"version"`
	// Selector is for people, as the file's name is a digest.
	Selector string `json:"selector"`
	Selection
}

// CanServe reports whether a tunnel can end at an address.
func CanServe(addr netip.Addr) bool { return addr.Is4() && addr.IsGlobalUnicast() }

// Node returns the selected Node of that name. s may be nil.
func (s *Selection) Node(name string) (node SelectedNode, found bool) {
	if s == nil {
		return node, false
	}
	if i := slices.IndexFunc(s.Nodes, func(n SelectedNode) bool { return n.Name == name }); i >= 0 {
		return s.Nodes[i], true
	}
	return node, false
}

func selectorFile(selector string) string { return PodID{Name: selector}.fileName() }

// Selection returns what a selector matches. It is nil until ip-masq-kube has answered.
func (s Cluster) Selection(selector string) (*Selection, error) {
	var file selectionFile
	path := s.path(selectedFolder, selectorFile(selector))
	data, err := readJSON(path, &file, &file.Version)
	switch {
	case data == nil:
		return nil, err
	case file.Nodes == nil || slices.ContainsFunc(file.Nodes, func(n SelectedNode) bool { return !CanServe(n.Address) }):
		return nil, fmt.Errorf("%s: %w", path, errDamaged)
	}
	file.ID = rangesID(data)
	return &file.Selection, nil
}

// SetSelection stores what a selector matches, but for Nodes with no address.
func (w *Writer) SetSelection(selector string, nodes []SelectedNode) error {
	nodes = slices.DeleteFunc(append([]SelectedNode{}, nodes...), func(n SelectedNode) bool { return !CanServe(n.Address) })
	slices.SortFunc(nodes, func(a, b SelectedNode) int { return cmp.Compare(a.Name, b.Name) })
	file := selectionFile{clusterVersion, selector, Selection{Nodes: nodes[:min(len(nodes), egress.MaxSlots)], Count: len(nodes)}}
	data, _ := json.Marshal(file) // names and addresses always encode
	// Synced: after a power cut, pods use these gateways before the API server answers.
	return w.stamp(w.put(w.store.path(selectedFolder, selectorFile(selector)), append(data, '\n'), atomicfile.WriteSynced))
}

// KeepSelections forgets all but those of some selectors.
func (w *Writer) KeepSelections(selectors []string) error {
	others, err := w.store.filesBeside(selectedFolder, selectors)
	for _, path := range others {
		err = errors.Join(err, w.remove(path))
	}
	return w.stamp(err)
}

// filesBeside returns the paths in a folder that are of none of some selectors.
func (s Cluster) filesBeside(folder string, selectors []string) (paths []string, err error) {
	files, err := os.ReadDir(s.path(folder))
	for _, file := range files {
		if !slices.ContainsFunc(selectors, func(selector string) bool { return selectorFile(selector) == file.Name() }) {
			paths = append(paths, s.path(folder, file.Name()))
		}
	}
	return paths, ignoreMissing(err)
}

// WantSelections asks ip-masq-kube to watch the Nodes that some selectors match. It needs no lock:
// each writer of a wish writes the same, and its name proves it whole.
func (s Cluster) WantSelections(selectors []string) (err error) {
	for _, selector := range selectors {
		path := s.path(selectorWishFolder, selectorFile(selector))
		if text, _ := os.ReadFile(path); string(text) != selector {
			err = errors.Join(err, os.MkdirAll(s.path(selectorWishFolder), 0o700), os.WriteFile(path, []byte(selector), 0o600))
		}
	}
	return err
}

// SelectorsWanted returns what WantSelections has asked for.
func (s Cluster) SelectorsWanted() (selectors []string, err error) {
	files, err := os.ReadDir(s.path(selectorWishFolder))
	err = ignoreMissing(err)
	for _, file := range files {
		text, unread := os.ReadFile(s.path(selectorWishFolder, file.Name()))
		err = errors.Join(err, ignoreMissing(unread))
		if selectorFile(string(text)) == file.Name() {
			selectors = append(selectors, string(text))
		}
	}
	return selectors, err
}

// ReleaseSelections is ReleaseRanges for all selectors but some.
func (s Cluster) ReleaseSelections(kept []string, age time.Duration) error {
	others, err := s.filesBeside(selectorWishFolder, kept)
	for _, path := range others {
		err = errors.Join(err, removeIfOlder(path, age))
	}
	return err
}

// HolderSocket names the socket on which the watcher takes ip-masq-kube's word on floating addresses.
func (s Cluster) HolderSocket() string { return s.path("holder.sock") }
