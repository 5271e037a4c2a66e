package agent

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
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

func TestTheFirstConfigMapWithAFileIsThePolicy(t *testing.T) {
	g := NewWithT(t)
	absent := mountConfigMap(t, "absent", nil)
	theirs := mountConfigMap(t, "theirs", map[string]string{"config": "theirs", "config.bak": "old"})
	ours := mountConfigMap(t, "ip-masq", map[string]string{"a.yaml": "ours"})

	got, err := firstPolicy([]*os.Root{absent, theirs, ours})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(got.from).To(Equal(theirs.Name()))
	g.Expect(got.files).To(Equal([]config.File{{Name: "config", Data: []byte("theirs")}}))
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
		mounted, err := firstPolicy([]*os.Root{mountConfigMap(t, c.name, c.data)})
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(mounted.leftOut).To(Equal(c.leftOut))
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
