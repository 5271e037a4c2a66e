package agent

import (
	"path/filepath"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/nodestatus"
)

// maxIneffective bounds the Events of one policy, which every node sends.
const maxIneffective = 5

// review is what the node's policy files said when they last were good.
type review struct {
	namesMasquerade, auto bool
	// ineffective tells of settings that can decide no connection, such as a shadowed workload.
	ineffective []string
	egress      egress.Settings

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
	*r = review{namesMasquerade: source.Masquerade.Set, auto: settings.Auto(), egress: settings.Egress, state: state}
	warnings := settings.Ineffective(nil)
	for _, warning := range warnings[:min(len(warnings), maxIneffective)] {
		r.ineffective = append(r.ineffective, warning.String())
	}
}

// onSelections tells of each nodeSelector that matches no Node, or more than can serve.
func (r *review) onSelections(cluster facts.Cluster) (all []advice) {
	for _, choice := range cluster.Choices(&r.egress) {
		switch {
		case choice.IsEmpty():
			all = append(all, advice{nodestatus.NoGatewayNodes, choice.Trouble()})
		case choice.IsCut():
			all = append(all, advice{nodestatus.TooManyGatewayNodes, choice.Trouble()})
		}
	}
	return all
}
