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
	// assumedName can be no ConfigMap's key.
	assumedName = "+assumed.yaml"
)

// podPolicy is what the pod's folders want on the node.
type podPolicy struct {
	from    string
	files   []config.File
	leftOut []string
}

// firstPolicy returns the policy of the first folder that has a file.
func firstPolicy(folders []*os.Root) (podPolicy, error) {
	for _, folder := range folders {
		files, err := readFolder(folder)
		if err != nil {
			return podPolicy{from: folder.Name()}, err
		}
		if slices.ContainsFunc(files, func(file config.File) bool { return !config.IsSkipped(file.Name) }) {
			return choose(folder, files)
		}
	}
	return podPolicy{}, nil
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
