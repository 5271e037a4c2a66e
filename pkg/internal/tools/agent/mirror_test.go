package agent

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
)

// mountConfigMap lays files out as kubelet does.
func mountConfigMap(t *testing.T, name string, files map[string]string) *os.Root {
	t.Helper()
	g := NewWithT(t)
	dir := filepath.Join(t.TempDir(), name)
	g.Expect(os.Mkdir(dir, 0o755)).To(Succeed())
	folder, err := os.OpenRoot(dir)
	g.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(func() { _ = folder.Close() })
	g.Expect(folder.Mkdir("..2026_01_01", 0o755)).To(Succeed())
	g.Expect(folder.Symlink("..2026_01_01", "..data")).To(Succeed())
	for name, text := range files {
		g.Expect(folder.WriteFile("..2026_01_01/"+name, []byte(text), 0o644)).To(Succeed())
		g.Expect(folder.Symlink("..data/"+name, name)).To(Succeed())
	}
	return folder
}

func TestWhichFilesOfTwoConfigMapsCount(t *testing.T) {
	type data = map[string]string
	const (
		list, theirCopy = "nonMasqueradeCIDRs: 10.1.0.0/16", "+from-ip-masq-agent-config"
		firstDefault    = "# These destinations see the pod's own address\nnonMasqueradeCIDRs:\n  - rfc1918\n"
	)
	for title, c := range map[string]struct {
		theirs, ours  data
		copies, files []string
		ignored       int
	}{
		"both, under one key":     {theirs: data{"config": list}, ours: data{"config": "{}"}, files: []string{theirCopy, "config"}},
		"their default list":      {theirs: data{"config": "{}"}, ours: data{"a": list}, files: []string{assumedName, theirCopy, "a"}},
		"0.1.0's default alone":   {ours: data{"policy.yaml": firstDefault}, files: []string{"policy.yaml"}},
		"0.1.0's beside theirs":   {theirs: data{"config": list}, ours: data{"policy.yaml": firstDefault}, copies: []string{"policy.yaml"}, files: []string{theirCopy}, ignored: 1},
		"0.1.0's after Helm":      {theirs: data{"config": list}, ours: data{"policy.yaml": firstDefault, upgradeKey: "masquerade: true"}, files: []string{theirCopy, upgradeKey}, ignored: 1},
		"0.1.0's from Windows":    {theirs: data{"config": list}, ours: data{"policy.yaml": "\uFEFF" + strings.ReplaceAll(firstDefault, "\n", "\r\n")}, files: []string{theirCopy}, ignored: 1},
		"0.1.0's and more":        {theirs: data{"config": list}, ours: data{"policy.yaml": firstDefault + "sweep: false"}, files: []string{theirCopy, "policy.yaml"}},
		"ours is pruned":          {theirs: data{"config": list}, copies: []string{theirCopy, "a"}, files: []string{theirCopy, "a"}, ignored: 1},
		"theirs is deleted":       {ours: data{"a": list}, copies: []string{assumedName, theirCopy, "a"}, files: []string{"a"}},
		"both are gone":           {copies: []string{assumedName, flowLogName, theirCopy}, files: []string{assumedName, theirCopy}, ignored: 1},
		"an earlier agent's copy": {theirs: data{"config": list}, copies: []string{"config"}, files: []string{theirCopy}},
		"only a default":          {copies: []string{defaultName}},
	} {
		g := NewWithT(t)
		var copies []config.File
		for _, name := range c.copies {
			copies = append(copies, config.File{Name: name})
		}
		got, err := mergePolicy([]*os.Root{mountConfigMap(t, "ip-masq-agent", c.theirs), mountConfigMap(t, "ip-masq", c.ours)}, copies)
		g.Expect(err).NotTo(HaveOccurred())
		var names []string
		for _, file := range got.files {
			names = append(names, file.Name)
		}
		g.Expect(names).To(Equal(c.files), title)
		g.Expect(got.ignored).To(HaveLen(c.ignored), title)
	}
}

func TestAMountedConfigMapMeansWhatItsManifestDoes(t *testing.T) {
	const first, second = "nonMasqueradeCIDRs: 10.1.0.0/16", "nonMasqueradeCIDRs: 10.2.0.0/16"
	for _, c := range []struct {
		name    string
		data    map[string]string
		keeps   string
		leftOut []string
	}{
		{"ip-masq", map[string]string{"a": first, "config": second}, "[10.1.0.0/16 10.2.0.0/16]", nil},
		{"nat", map[string]string{"a": first, "config": second}, "[10.2.0.0/16]", []string{"a"}},
		{"nat", map[string]string{"a": first}, "[10.1.0.0/16]", nil},
		{"ip-masq-agent", map[string]string{"config": first}, "[10.1.0.0/16]", nil},
		{"ip-masq-agent", map[string]string{"config": "", "config-next": second}, "[10.0.0.0/8 172.16.0.0/12 192.168.0.0/16]", []string{"config-next"}},
	} {
		g := NewWithT(t)
		mounted, err := mergePolicy([]*os.Root{mountConfigMap(t, c.name, c.data)}, nil)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(mounted.ignored).To(HaveLen(len(c.leftOut)))
		for i, key := range c.leftOut {
			g.Expect(mounted.ignored[i]).To(HaveSuffix(config.LeftOut(key)))
		}
		manifest, err := json.Marshal(map[string]any{"kind": "ConfigMap", "metadata": map[string]string{"name": c.name}, "data": c.data})
		g.Expect(err).NotTo(HaveOccurred())

		for _, files := range [][]config.File{mounted.files, {{Name: "manifest", Data: manifest}}} {
			source, err := config.ParseFiles(files)
			g.Expect(err).NotTo(HaveOccurred())
			var keeps []string
			for _, r := range source.Lists.Keep {
				keeps = append(keeps, r.Prefix.String())
			}
			g.Expect(fmt.Sprint(keeps)).To(Equal(c.keeps), "%s", manifest)
		}
	}
}

func TestMirrorTouchesOnlyItsOwnFiles(t *testing.T) {
	g := NewWithT(t)
	dir := t.TempDir()
	for _, name := range []string{"admin.yaml", "configmap-gone.yaml", "configmap-a.yaml"} {
		g.Expect(os.WriteFile(filepath.Join(dir, name), []byte("old"), 0o644)).To(Succeed())
	}
	files := []config.File{{Name: "a.yaml", Data: []byte("new")}}

	g.Expect(mirror(files, dir)).To(BeTrue())
	g.Expect(config.ReadFiles([]string{dir})).To(Equal([]config.File{
		{Name: dir + "/admin.yaml", Data: []byte("old")},
		{Name: dir + "/configmap-a.yaml", Data: []byte("new")},
	}))
	g.Expect(mirror(files, dir)).To(BeFalse())
}
