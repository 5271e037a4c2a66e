package agent

import (
	"path/filepath"

	"ip-masq/pkg/internal/input/config"
)

// maxIneffective bounds the Events of one policy, which every node sends.
const maxIneffective = 5

// review is what the node's policy files said when they last were good.
type review struct {
	namesMasquerade, auto bool
	// ineffective tells of settings that can decide no connection, such as a shadowed workload.
	ineffective []string

	state string
}

// refresh reads the folder again if it has changed. It is for install and doctor to tell of bad files.
func (r *review) refresh(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, "*")) // the pattern is valid
	state := stateOf(paths)
	if state == r.state {
		return
	}
	r.state = state
	files, err := config.ReadFiles([]string{dir})
	if err != nil {
		return
	}
	source, err := config.ParseFiles(files)
	if err != nil {
		return
	}
	settings, _ := config.Merge(&config.Source{}, source, false)
	*r = review{namesMasquerade: source.Masquerade.Set, auto: settings.Auto(), state: state}
	warnings := settings.Ineffective(nil)
	for _, warning := range warnings[:min(len(warnings), maxIneffective)] {
		r.ineffective = append(r.ineffective, warning.String())
	}
}
