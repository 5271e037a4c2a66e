package install

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

// Upgrade replaces every installed copy of the plugin, the wrapper's too. It edits no conflist.
func (in Installer) Upgrade() error {
	dirs := holding(slices.Concat([]string{in.BinDir, in.WrapperDir, in.NetavarkDir}, in.Layout.BinDirsFor(""), in.notedDirs()), pluginType)
	if len(dirs) == 0 {
		in.Report.Note("No copy of the plugin is installed on this node.")
	}
	var failures []error
	for _, dir := range dirs {
		failures = append(failures, in.PlaceBinary(dir))
	}
	return errors.Join(failures...)
}

// PlaceBinary copies the program into a folder, unless it is there already.
func (in Installer) PlaceBinary(dir string) error {
	path := filepath.Join(dir, pluginType)
	in.removePending(path)
	if !in.Binary.isAt(path) {
		if err := in.change("Copying the plugin to "+path, "", func() error { return in.Binary.copyTo(path) }); err != nil {
			return err
		}
	}
	in.noteDirs(dir)
	return nil
}

// notedDirs returns the unusual folders into which a copy was put.
func (in Installer) notedDirs() []string { return readLines(in.CopiesFile) }

func readLines(path string) []string {
	text, _ := os.ReadFile(path) // most nodes have none
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

// noteDirs adds folders to the list, and drops from it those that hold no copy any more.
func (in Installer) noteDirs(dirs ...string) {
	if in.DryRun || in.CopiesFile == "" {
		return
	}
	usual, before := append(in.Layout.BinDirsFor(""), in.WrapperDir, in.NetavarkDir), in.notedDirs()
	dirs = slices.DeleteFunc(holding(slices.Concat(before, dirs), pluginType), func(dir string) bool {
		return slices.Contains(usual, dir) || strings.Contains(dir, "\n")
	})
	if slices.Equal(dirs, before) {
		return
	}
	if err := writeLines(in.CopiesFile, dirs); err != nil {
		in.Report.Warn("Cannot note where the plugin is, for install --upgrade: " + err.Error())
	}
}

func writeLines(path string, lines []string) error {
	if len(lines) == 0 {
		return removeIfThere(path)
	}
	dir, name := filepath.Split(path)
	if err := errors.Join(os.MkdirAll(dir, 0o755), RemovePending(dir, name)); err != nil {
		return err
	}
	return renameio.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644, renameio.WithTempDir(dir))
}
