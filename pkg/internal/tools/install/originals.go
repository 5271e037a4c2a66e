package install

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/input/conflist"
)

// originalsFile, in the dataDir, lists the conflists that have a copy: a
// runtime does not tell a plugin from which file it was called.
const originalsFile = "copied-conflists"

// notedOriginal is one line of that file.
type notedOriginal struct {
	// stamp is the file's when an ADD or a DEL last compared it with its copy, or "".
	stamp, path string
}

func (o notedOriginal) hasChanged() bool { return o.stamp == "" || o.stamp != stampOf(o.path) }

// stampOf returns "" for a file that is gone.
func stampOf(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprintf("%d-%d-%d", stat.Ino, stat.Size, stat.Ctim.Nano())
}

func readOriginals(dataDir string) (noted []notedOriginal) {
	for _, line := range readLines(filepath.Join(dataDir, originalsFile)) {
		stamp, path, _ := strings.Cut(line, " ")
		noted = append(noted, notedOriginal{stamp, path})
	}
	return noted
}

func writeOriginals(dataDir string, noted []notedOriginal) error {
	var lines []string
	for _, original := range noted {
		lines = append(lines, original.stamp+" "+original.path)
	}
	return writeLines(filepath.Join(dataDir, originalsFile), lines)
}

// noteOriginal has ADD and DEL look after a file's copy.
func (in Installer) noteOriginal(dataDir, path string) error {
	noted := readOriginals(dataDir)
	if in.DryRun || slices.ContainsFunc(noted, func(o notedOriginal) bool { return o.path == path }) {
		return nil
	}
	return writeOriginals(dataDir, append(noted, notedOriginal{path: path}))
}

// forgetOriginals drops those that have no copy any more.
func (in Installer) forgetOriginals(dataDir string) error {
	noted := readOriginals(dataDir)
	if in.DryRun || len(noted) == 0 {
		return nil
	}
	return writeOriginals(dataDir, slices.DeleteFunc(noted, func(o notedOriginal) bool {
		_, hasCopy := conflist.CopyOf(o.path)
		return !hasCopy
	}))
}
