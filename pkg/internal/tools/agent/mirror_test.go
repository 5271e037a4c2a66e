package agent

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
)

// mountConfigMap lays files out as kubelet does.
func mountConfigMap(t *testing.T, files map[string]string) *os.Root {
	t.Helper()
	g := NewWithT(t)
	folder, err := os.OpenRoot(t.TempDir())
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
	absent := mountConfigMap(t, nil)
	theirs := mountConfigMap(t, map[string]string{"config": "theirs", "config.bak": "old"})
	ours := mountConfigMap(t, map[string]string{"a.yaml": "ours"})

	files, from, err := firstPolicy([]*os.Root{absent, theirs, ours})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(from).To(Equal(theirs.Name()))
	g.Expect(files).To(Equal([]config.File{{Name: "config", Data: []byte("theirs")}}))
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
