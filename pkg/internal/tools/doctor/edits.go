package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/policy"
)

const (
	// mirrored starts the name of each file that the DaemonSet copies, and would copy again.
	mirrored = "configmap-"
	// editConfigMap prefers ip-masq-agent's, as the DaemonSet does.
	editConfigMap = `kubectl -n kube-system edit "$(kubectl -n kube-system get configmap ip-masq-agent -o name 2>/dev/null || echo configmap/ip-masq)"`
	k3sFolder     = "/var/lib/rancher/k3s/"
	// backendFile is read last, so that it overrules the others.
	backendFile = "zz-backend.yaml"
)

// writePolicy returns the commands that add a policy file to a network.
func (e *exam) writePolicy(network, name, content string) string {
	var paths []string
	if n := e.network(network); n != nil && n.Current != nil {
		paths = n.Current.Settings.ConfigPaths
	}
	var lastFile policy.Origin
	for _, path := range paths {
		if copies, _ := filepath.Glob(filepath.Join(path, mirrored+"*")); copies != nil {
			return editCopiesIn(path) + " # add " + content
		}
		if isFolder(path) {
			return fmt.Sprintf("mkdir -p %s && echo %s > %s && %s", words.Quote(path), words.Quote(content), words.Quote(filepath.Join(path, name)), e.command("sync"))
		}
		lastFile.File = path
	}
	// The network reads no folder, so a new file would go unseen.
	return e.edit(network, lastFile) + " # add " + content
}

// editCopiesIn first makes the ConfigMap, if the node is on the DaemonSet's default.
func editCopiesIn(dir string) string {
	text, err := os.ReadFile(filepath.Join(dir, mirrored+"+default.yaml"))
	if err != nil {
		return editConfigMap
	}
	return "kubectl -n kube-system create configmap ip-masq " + words.Quote("--from-literal=policy.yaml="+strings.TrimSpace(string(text))) + " && " + editConfigMap
}

// isFolder goes by the name if nothing is there yet.
func isFolder(path string) bool {
	if info, err := os.Stat(path); err == nil {
		return info.IsDir()
	}
	return filepath.Ext(path) == "" || filepath.Ext(path) == ".d"
}

// edit returns the commands that open a network's policy file at a line, and apply it.
func (e *exam) edit(network string, at policy.Origin) string {
	if at.File == "" || at.File == config.ConflistOrigin {
		return e.editConflistOf(network)
	}
	if strings.HasPrefix(filepath.Base(at.File), mirrored) {
		return editCopiesIn(filepath.Dir(at.File))
	}
	if _, err := os.Lstat(at.File); err != nil && isFolder(at.File) {
		return "mkdir -p " + words.Quote(at.File) + " && " + e.command("sync")
	}
	return fmt.Sprintf("${EDITOR:-vi} +%d %s && %s", max(at.Line, 1), words.Quote(at.File), e.command("sync"))
}

// conflistOf returns a network's file. A runtime does not say which it read, so it goes by the name.
func (e *exam) conflistOf(network string) (ConflistSurvey, bool) {
	if i := slices.IndexFunc(e.Conflists, func(c ConflistSurvey) bool { return c.Name == network }); i >= 0 {
		return e.Conflists[i], true
	}
	return ConflistSurvey{}, false
}

// editConflistOf names the source of a file that a program would write again.
func (e *exam) editConflistOf(network string) string {
	list, found := e.conflistOf(network)
	switch {
	case !found:
		return "# edit the conflist of network " + oneLine(network) + ", which is in none of the usual folders"
	case list.Copy:
		// Our entry lasts there, whoever rewrites the original.
	case strings.HasPrefix(list.Path, k3sFolder):
		return "# k3s rewrites " + oneLine(list.Path) + ": edit a copy, and name that by --flannel-cni-conf"
	case list.Flannel:
		return "# flannel's pod rewrites " + oneLine(list.Path) + "\n# kubectl -n kube-flannel edit configmap kube-flannel-cfg"
	}
	return "${EDITOR:-vi} " + words.Quote(list.Path)
}

// oneLine keeps text from ending the shell comment that it is put in.
func oneLine(text string) string { return strings.NewReplacer("\n", " ", "\r", " ").Replace(text) }
