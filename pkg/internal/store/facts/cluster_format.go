package facts

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
)

const (
	clusterVersion = 1
	// maxBytes is above the largest object that the API server stores, and the ranges of 50,000 Nodes.
	maxBytes = 8 << 20
)

var errDamaged = errors.New("it is damaged; restart ip-masq-kube, which writes it again")

type labelsFile struct {
	Version int `json:"version"`
	// PodID is for people, as the file's name is a digest.
	PodID
	Labels Labels `json:"labels"`
}

func encodeLabels(id PodID, labels Labels) []byte {
	if labels == nil {
		labels = Labels{}
	}
	data, _ := json.Marshal(labelsFile{clusterVersion, id, labels}) // strings always encode
	return append(data, '\n')
}

func readLabels(path string) (Labels, error) {
	var file labelsFile
	data, err := readJSON(path, &file, &file.Version)
	switch {
	case data == nil:
		return nil, err
	case file.Labels == nil:
		return nil, fmt.Errorf("%s: %w", path, errDamaged)
	}
	return file.Labels, nil
}

// Ranges holds the podCIDRs and the internal addresses of every Node.
type Ranges struct {
	Pods  []netip.Prefix `json:"pods"`
	Nodes []netip.Prefix `json:"nodes"`
	// ID is a digest of the file that they were read from, and Text its bytes.
	ID   string `json:"-"`
	Text []byte `json:"-"`
}

type rangesOnDisk struct {
	Version int `json:"version"`
	Ranges
}

// encodeRanges gives the same bytes for the same ranges in any order.
func encodeRanges(r Ranges) []byte {
	sorted := func(prefixes []netip.Prefix) []netip.Prefix {
		own := append([]netip.Prefix{}, prefixes...)
		slices.SortFunc(own, netip.Prefix.Compare)
		return slices.Compact(own)
	}
	data, _ := json.Marshal(rangesOnDisk{clusterVersion, Ranges{Pods: sorted(r.Pods), Nodes: sorted(r.Nodes)}}) // prefixes always encode
	return append(data, '\n')
}

// IsUsable reports whether a prefix may stand in Ranges.
func IsUsable(p netip.Prefix) bool { return p.IsValid() && p == p.Masked() && !p.Addr().Is4In6() }

// readRanges reads the store's file, or a copy of it. It returns nil if there is none.
func readRanges(path string) (*Ranges, error) {
	var file rangesOnDisk
	data, err := readJSON(path, &file, &file.Version)
	if data == nil {
		return nil, err
	}
	for _, list := range [][]netip.Prefix{file.Pods, file.Nodes} {
		if list == nil || slices.ContainsFunc(list, func(p netip.Prefix) bool { return !IsUsable(p) }) {
			return nil, fmt.Errorf("%s: %w", path, errDamaged)
		}
	}
	file.ID, file.Text = rangesID(data), data
	return &file.Ranges, nil
}

func rangesID(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:16])
}

// readJSON returns the file's bytes; nil if it is missing or bad. found is the target's version field.
func readJSON[T any](path string, target *T, found *int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxBytes>>20)
	}
	err = json.Unmarshal(bytes.TrimPrefix(data, []byte("\uFEFF")), target)
	switch {
	case *found > clusterVersion:
		return nil, fmt.Errorf("%s has format version %d and this ip-masq reads up to %d; use ip-masq and ip-masq-kube of one release", path, *found, clusterVersion)
	case err != nil || *found != clusterVersion:
		return nil, fmt.Errorf("%s: %w", path, errDamaged)
	}
	return data, nil
}
