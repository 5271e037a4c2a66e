package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/revisions"
)

const (
	// legacyName is a file in the node's policy folder, which the plugin skips.
	legacyName = ".agent.json"
	// earlierDefault is the default policy of 0.2.0's chart.
	earlierDefault = "nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]"

	askForMasquerade = "the policy has no masquerade key. This node was installed before 0.3.0 and keeps the defaults of that time, but a new node gets " +
		"masquerade: auto and no default list. Write masquerade: true or masquerade: auto in the ConfigMap " + config.OurConfigMap +
		", with the ranges that you exempt; the earlier default was " + earlierDefault
)

// legacy is what a node keeps of an agent before 0.3.0, so that an upgrade changes no source.
type legacy struct {
	PlainEntry    bool   `json:"plainEntry,omitempty"`
	DefaultPolicy string `json:"defaultPolicy,omitempty"`
}

// findLegacy decides once for each node: afterwards the signs could be this release's own.
func findLegacy(policyDir, dataDir string) (*legacy, error) {
	var found legacy
	path := filepath.Join(policyDir, legacyName)
	data, err := os.ReadFile(path)
	if err == nil {
		if err := json.Unmarshal(data, &found); err != nil {
			return nil, fmt.Errorf(`%s is damaged; write {} in it, or {"plainEntry": true} on a node that was installed before 0.3.0: %w`, path, err)
		}
		return &found, nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if found, err = inferLegacy(policyDir, dataDir); err != nil {
		return nil, err
	}
	data, _ = json.Marshal(found) // strings and flags always encode
	if err := os.MkdirAll(policyDir, 0o755); err != nil {
		return nil, err
	}
	if err := renameio.WriteFile(path, data, 0o644, renameio.WithTempDir(policyDir)); err != nil {
		return nil, err
	}
	return &found, nil
}

// inferLegacy goes by an earlier agent's copies, or else by the stored policies:
// some systems lose /etc/cni at each boot.
func inferLegacy(policyDir, dataDir string) (found legacy, err error) {
	copies, err := readCopies(policyDir)
	if err != nil || len(copies) > 0 {
		found.PlainEntry = true
		if i := slices.IndexFunc(copies, func(file config.File) bool { return file.Name == defaultName }); i >= 0 {
			found.DefaultPolicy = strings.TrimSpace(string(copies[i].Data))
		}
		return found, err
	}
	// An agent that had nothing to copy still made the folder.
	entries, err := os.ReadDir(policyDir)
	isEmpty := err == nil && len(entries) == 0

	store := revisions.Open(dataDir)
	networks, err := store.Networks()
	for _, network := range networks {
		good, err := store.LastGood(network)
		if err != nil || !isPlain(good.Entry) {
			continue
		}
		found.PlainEntry = found.PlainEntry || isEmpty || hasRead(good, copyPrefix)
		if hasRead(good, copyPrefix+defaultName) {
			found.DefaultPolicy = earlierDefault
		}
	}
	return found, err
}

func isPlain(entry []byte) bool {
	source, err := config.ParseEntry(entry)
	return err == nil && !source.Masquerade.Set
}

func hasRead(r *revisions.Revision, prefix string) bool {
	return slices.ContainsFunc(r.Settings.Files, func(file config.FileSummary) bool { return strings.HasPrefix(filepath.Base(file.Name), prefix) })
}
