// Package buildinfo holds what the linker knows about this binary.
package buildinfo

import "runtime/debug"

// Version is set by the Makefile, or else names the commit. It must be a semantic
// version, because Nomad reads one from every program in its cni_path.
var Version string

func init() {
	if Version == "" {
		info, _ := debug.ReadBuildInfo()
		Version = ofCommit(info)
	}
}

func ofCommit(info *debug.BuildInfo) string {
	const unreleased, shortHash = "0.0.0-dev", 12
	if info == nil {
		return unreleased
	}
	var commit, edits string
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = "+" + setting.Value[:min(shortHash, len(setting.Value))]
		case setting.Key == "vcs.modified" && setting.Value == "true":
			edits = ".dirty"
		}
	}
	if commit == "" {
		return unreleased
	}
	return unreleased + commit + edits
}
