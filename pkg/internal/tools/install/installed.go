package install

import (
	"path/filepath"
	"slices"
)

// Copy is an installed copy of the plugin.
type Copy struct {
	Dir string
	// Current is set if it is the same program as the installer's Binary.
	Current bool
	// Wraps is set if the wrapper's links are beside it.
	Wraps bool
}

// Copies returns those in the usual folders and in the noted ones.
func (in Installer) Copies() (copies []Copy) {
	for _, dir := range holding(slices.Concat([]string{in.WrapperDir, in.NetavarkDir}, in.Layout.BinDirsFor(""), in.notedDirs()), pluginType) {
		copies = append(copies, Copy{dir, in.Binary.isAt(filepath.Join(dir, pluginType)), isWrapperLink(filepath.Join(dir, "bridge"))})
	}
	return copies
}
