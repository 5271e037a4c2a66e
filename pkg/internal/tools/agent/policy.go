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
)

const (
	kubeletData = "..data"
	// These can be no ConfigMap's keys, and are read before any.
	assumedName = "+assumed.yaml"
	defaultName = "+default.yaml"
	flowLogName = "+flowlog.yaml"
)

// podPolicy is what the pod's folders want on the node.
type podPolicy struct {
	from    string
	files   []config.File
	leftOut []string
	// passedOver holds the later folders that have files too.
	passedOver []string
	// orphaned is set if files are the node's copies of a ConfigMap that is gone.
	orphaned bool
}

// ignored says what an operator may wrongly believe to be in force.
func (p podPolicy) ignored() (warnings []string) {
	name := filepath.Base(p.from)
	for _, key := range p.leftOut {
		warnings = append(warnings, name+": "+config.LeftOut(key))
	}
	for _, other := range p.passedOver {
		warnings = append(warnings, fmt.Sprintf("the ConfigMap %s is ignored while the ConfigMap %s exists; edit that one, or delete it", filepath.Base(other), name))
	}
	if p.orphaned {
		warnings = append(warnings, "the policy's ConfigMap is gone or empty. This node keeps its last copy, but a new node gets the default; create the ConfigMap "+config.OurConfigMap)
	}
	return warnings
}

// firstPolicy returns the policy of the first folder that has a file.
func firstPolicy(folders []*os.Root) (podPolicy, error) {
	for i, folder := range folders {
		files, err := readFolder(folder)
		if err != nil {
			return podPolicy{from: folder.Name()}, err
		}
		if !hasPolicy(files) {
			continue
		}
		p, err := choose(folder, files)
		for _, later := range folders[i+1:] {
			if files, _ := readFolder(later); hasPolicy(files) {
				p.passedOver = append(p.passedOver, later.Name())
			}
		}
		return p, err
	}
	return podPolicy{}, nil
}

func hasPolicy(files []config.File) bool {
	return slices.ContainsFunc(files, func(file config.File) bool { return !config.IsSkipped(file.Name) })
}

// fallBack is for a pod with no ConfigMap. The default never takes the place of
// an operator's policy, whose ConfigMap may have been pruned by mistake.
func fallBack(defaultPolicy, nodeDir string) (podPolicy, error) {
	copies, err := readCopies(nodeDir)
	copies = slices.DeleteFunc(copies, func(file config.File) bool { return file.Name == defaultName || file.Name == flowLogName })
	if len(copies) > 0 || err != nil {
		return podPolicy{from: nodeDir, files: copies, orphaned: true}, err
	}
	return podPolicy{from: "--default-policy", files: []config.File{{Name: defaultName, Data: []byte(defaultPolicy + "\n")}}}, nil
}

func flowLogFiles(path string) []config.File {
	if path == "" {
		return nil
	}
	return []config.File{{Name: flowLogName, Data: fmt.Appendf(nil, "flowLog: %q\n", path)}}
}

// choose applies config's rule for ConfigMaps, with the folder's name for the ConfigMap's.
func choose(folder *os.Root, files []config.File) (podPolicy, error) {
	p, name := podPolicy{from: folder.Name()}, filepath.Base(folder.Name())
	var keys []string
	for _, file := range files {
		keys = append(keys, file.Name)
	}
	chosen, _ := config.PolicyKeys(name, keys)
	_, notMounted := folder.Readlink(kubeletData)
	if name != config.AgentConfigMap && (notMounted != nil || len(chosen) == 0) {
		// A plain folder, or our own ConfigMap mounted under another name.
		chosen, _ = config.PolicyKeys(config.OurConfigMap, keys)
	}
	if len(chosen) == 0 {
		return p, errors.New(config.LeftOut(keys[0]))
	}
	for _, file := range files {
		if slices.Contains(chosen, file.Name) {
			p.files = append(p.files, file)
		} else {
			p.leftOut = append(p.leftOut, file.Name)
		}
	}
	if name == config.AgentConfigMap {
		// First, so that the node is never without the list while it is taken out.
		p.files = append(assumedByAgent(p.files), p.files...)
	}
	return p, nil
}

// assumedByAgent returns a file with ip-masq-agent's default list, if files have
// none. Bad files are copied as they are, so that the node reports them.
func assumedByAgent(files []config.File) []config.File {
	source, err := config.ParseFiles(files)
	if err != nil || source.NamesExemptions {
		return nil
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
