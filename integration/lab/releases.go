package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// ReleaseDir is the folder in which `make released` has put the binary of an
// earlier release, such as "0.2.0". integration/releases names their commits.
func ReleaseDir(version string) (string, error) {
	checkout, err := Checkout()
	if err != nil {
		return "", err
	}
	releases, err := os.ReadFile(filepath.Join(checkout, "integration/releases"))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(releases)) {
		commit, found := strings.CutPrefix(strings.TrimSpace(line), version+" ")
		if !found {
			continue
		}
		dir := filepath.Join(checkout, ".cache/released", commit)
		if _, err := os.Stat(filepath.Join(dir, "ip-masq")); err != nil {
			return "", fmt.Errorf("%w; run: make released", err)
		}
		return dir, nil
	}
	return "", fmt.Errorf("integration/releases does not list %s", version)
}
