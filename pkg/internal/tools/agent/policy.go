package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/nodestatus"
)

const (
	kubeletData = "..data"
	// These can be no ConfigMap's keys, and are read before any.
	assumedName = "+assumed.yaml"
	defaultName = "+default.yaml"
	flowLogName = "+flowlog.yaml"
	// earlierPrefix starts the keys of every folder but the last, which has the last word.
	earlierPrefix = "+from-"

	// upgradeKey is what helm upgrade from an earlier release adds to our ConfigMap.
	upgradeKey = "00-upgrade.yaml"
)

// configMap is the policy in one of the pod's folders.
type configMap struct {
	name  string
	files []config.File
}

// podPolicy is what the pod's folders want on the node.
type podPolicy struct {
	files []config.File
	// ignored says what an operator may wrongly believe to be in force.
	ignored []string
	// digests holds, by its name, that of each folder that was read.
	digests map[string]string
}

// mergePolicy returns the files of all folders. copies are the node's from the last time.
func mergePolicy(folders []*os.Root, copies []config.File) (p podPolicy, err error) {
	maps := make([]configMap, len(folders))
	p.digests = map[string]string{}
	for i, folder := range folders {
		var unread error
		if maps[i], unread = p.read(folder); unread != nil && err == nil {
			err = fmt.Errorf("reading the policy in %s: %w", folder.Name(), unread)
		}
	}
	if err != nil {
		return p, err
	}
	var agents []config.File
	if i := slices.IndexFunc(maps, func(m configMap) bool { return m.name == config.AgentConfigMap }); i >= 0 {
		agents = maps[i].files
	}
	for i, m := range maps {
		if len(agents) > 0 && m.name == config.OurConfigMap {
			m.files = p.withoutFirstDefault(m.files)
		}
		for _, file := range m.files {
			if i < len(maps)-1 {
				file.Name = earlierPrefix + m.name + "-" + file.Name
			}
			p.files = append(p.files, file)
		}
	}
	if len(maps[len(maps)-1].files) == 0 {
		p.keepOrphans(maps, copies)
	}
	// First, so that the node is never without the list while it is taken out.
	p.files = append(assumedByAgent(agents, p.files), p.files...)
	return p, nil
}

// keepOrphans is for a pod without its last ConfigMap, which may have been
// pruned by mistake. Neither the default nor an earlier ConfigMap takes its place.
func (p *podPolicy) keepOrphans(maps []configMap, copies []config.File) {
	alone := len(p.files) == 0
	orphans := slices.DeleteFunc(slices.Clone(copies), func(file config.File) bool {
		if strings.HasPrefix(file.Name, "+") {
			return !alone || file.Name == defaultName || file.Name == flowLogName
		}
		// Earlier releases copied every ConfigMap under its bare keys.
		return slices.ContainsFunc(maps, func(m configMap) bool { return hasFile(m.files, file.Name) })
	})
	if len(orphans) > 0 {
		p.files = append(p.files, orphans...)
		p.ignored = append(p.ignored, "the policy's ConfigMap is gone or empty. This node keeps its last copy, but a new node has none; create the ConfigMap "+config.OurConfigMap)
	}
}

func hasFile(files []config.File, name string) bool {
	return slices.ContainsFunc(files, func(file config.File) bool { return file.Name == name })
}

// withoutFirstDefault leaves out the policy that 0.1.0's manifests made, if there
// is no other. Nobody chose it, and it would widen ip-masq-agent's list.
func (p *podPolicy) withoutFirstDefault(files []config.File) []config.File {
	const key = "policy.yaml"
	own := slices.DeleteFunc(slices.Clone(files), func(file config.File) bool { return file.Name == upgradeKey })
	if len(own) != 1 || own[0].Name != key || !isFirstDefault(own[0].Data) {
		return files
	}
	p.ignored = append(p.ignored, fmt.Sprintf("the ConfigMap %s holds only the default of 0.1.0, which does not count beside the ConfigMap %s; write your own policy in it",
		config.OurConfigMap, config.AgentConfigMap))
	return slices.DeleteFunc(files, func(file config.File) bool { return file.Name == key })
}

// isFirstDefault passes over comments and spacing, which an editor may have changed.
func isFirstDefault(text []byte) bool {
	var words []string
	for line := range strings.Lines(strings.TrimPrefix(string(text), "\uFEFF")) {
		line, _, _ = strings.Cut(line, "#")
		words = append(words, strings.Fields(line)...)
	}
	return slices.Equal(words, []string{"nonMasqueradeCIDRs:", "-", "rfc1918"})
}

func flowLogFiles(path string) []config.File {
	if path == "" {
		return nil
	}
	return []config.File{{Name: flowLogName, Data: fmt.Appendf(nil, "flowLog: %q\n", path)}}
}

// read applies config's rule for ConfigMaps, with the folder's name for the ConfigMap's.
func (p *podPolicy) read(folder *os.Root) (configMap, error) {
	m := configMap{name: filepath.Base(folder.Name())}
	files, err := readFolder(folder)
	p.digests[m.name] = digestOf(files)
	if err != nil || !slices.ContainsFunc(files, func(file config.File) bool { return !config.IsSkipped(file.Name) }) {
		return m, err
	}
	var keys []string
	for _, file := range files {
		keys = append(keys, file.Name)
	}
	chosen, _ := config.PolicyKeys(m.name, keys)
	_, notMounted := folder.Readlink(kubeletData)
	if m.name != config.AgentConfigMap && (notMounted != nil || len(chosen) == 0) {
		// A plain folder, or our own ConfigMap mounted under another name.
		chosen, _ = config.PolicyKeys(config.OurConfigMap, keys)
	}
	if len(chosen) == 0 {
		return m, &config.Error{Message: config.LeftOut(keys[0])}
	}
	for _, file := range files {
		if slices.Contains(chosen, file.Name) {
			m.files = append(m.files, file)
		} else {
			p.ignored = append(p.ignored, m.name+": "+config.LeftOut(file.Name))
		}
	}
	return m, nil
}

func digestOf(files []config.File) string {
	byKey := map[string][]byte{}
	for _, file := range files {
		byKey[file.Name] = file.Data
	}
	return nodestatus.Digest(byKey)
}

// assumedByAgent returns a file with ip-masq-agent's default list, if that agent's
// files have none. It leaves out what any of all masquerades.
func assumedByAgent(agents, all []config.File) []config.File {
	source, err := config.ParseFiles(agents)
	if len(agents) == 0 || err != nil || source.NamesExemptions {
		return nil
	}
	// Bad files are copied as they are, so that the node reports them.
	if together, err := config.ParseFiles(all); err == nil {
		source = together
	}
	text := "# The ConfigMap ip-masq-agent has no list, and this was that agent's default.\nnonMasqueradeCIDRs:\n"
	for _, prefix := range source.AssumedByAgent() {
		text += fmt.Sprintf("- %s\n", prefix)
	}
	return []config.File{{Name: assumedName, Data: []byte(text)}}
}

var errUpdating = errors.New("kubelet is updating the ConfigMap")

// readFolder reads one version of a mounted ConfigMap, or a plain folder.
func readFolder(folder *os.Root) ([]config.File, error) {
	version := func() string {
		if dir, err := folder.Readlink(kubeletData); err == nil {
			return dir
		}
		return "."
	}
	dir := version()
	files, err := readFiles(folder, dir)
	if version() != dir {
		return nil, errUpdating
	}
	return files, err
}

func readFiles(folder *os.Root, dir string) ([]config.File, error) {
	entries, err := fs.ReadDir(folder.FS(), dir)
	if err != nil {
		return nil, err
	}
	var files []config.File
	for _, entry := range entries {
		if entry.IsDir() || strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		data, err := folder.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, err
		}
		files = append(files, config.File{Name: entry.Name(), Data: data})
	}
	return files, nil
}
