package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/revisions"
)

// validateNode checks the conflists that have our entry, and the default policy folder.
func validateNode(layout conflist.Layout, policyDir, dataDir string) ([]validation, error) {
	var results []validation
	for _, path := range layout.Paths() {
		file, err := conflist.Read(path)
		if err != nil {
			if conflist.MentionsUs(path) {
				results = append(results, validate(path, nil))
			}
			continue
		}
		for _, list := range file.Networks() {
			if list.Entry().Exists() {
				v := newValidation(path, "conflist")
				v.take(list.Load())
				results = append(results, v)
			}
		}
	}
	if _, err := os.Lstat(policyDir); err == nil {
		results = append(results, validate(policyDir, nil))
	}
	if len(results) == 0 {
		return nil, fmt.Errorf("no conflist in %s has ip-masq, and there is no %s; name the files to check",
			strings.Join(layout.ConfDirs(), ", "), policyDir)
	}
	for _, fault := range refusedEdits(dataDir) {
		for i, v := range results {
			if v.Valid && slices.Contains(v.Read, fault.File) {
				results[i].Valid, results[i].Error, results[i].Read = false, fault, []string{}
			}
		}
	}
	return results, nil
}

// refusedEdits returns why networks are on their last good policy. Only root can tell.
func refusedEdits(dataDir string) (faults []*config.Error) {
	policies := revisions.Open(dataDir)
	networks, _ := policies.Networks()
	for _, network := range networks {
		good, err := policies.LastGood(network)
		if err != nil {
			continue
		}
		var fault *config.Error
		if now, err := policies.Current(network, good.Entry, good.Wrapped); err == nil && errors.As(now.Fault, &fault) {
			faults = append(faults, fault)
		}
	}
	return faults
}
