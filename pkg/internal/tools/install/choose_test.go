package install

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/conflist"
)

func TestTheUsualPathsAreFound(t *testing.T) {
	g := NewWithT(t)
	dir := writeFiles(t, map[string]string{
		"net.d/00-loopback.conf":    `{"name": "lo", "type": "loopback"}`,
		"net.d/05-old.conflist.bak": "not read",
		"net.d/10-pods.conflist":    ptpList("pods"),
		"net.d/87-other.conflist":   ptpList("other"),
		"opt/ptp":                   "",
		"lib/ptp":                   "",
		"libexec/bridge":            "",
		"k3s/ptp":                   "",
	})
	g.Expect(os.Symlink("opt", dir+"/alias")).To(Succeed())
	var in Installer
	in.Layout.Runtimes = []conflist.Runtime{
		{ConfDir: dir + "/absent", BinDirs: []string{dir + "/k3s"}},
		{ConfDir: dir + "/net.d", BinDirs: []string{dir + "/opt", dir + "/alias", dir + "/libexec", dir + "/lib"}},
	}

	file, err := in.findFirst()
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(file.Path).To(Equal(dir + "/net.d/10-pods.conflist"))
	g.Expect(in.findBinDirs(file)).To(Equal([]string{dir + "/opt", dir + "/lib"}))

	in.Layout.Runtimes = []conflist.Runtime{{ConfDir: dir + "/absent", BinDirs: []string{dir + "/libexec"}}}
	g.Expect(in.findFirst()).Error().To(MatchError(ContainSubstring("name one with --conflist")))
	g.Expect(in.findBinDirs(file)).Error().To(MatchError(ContainSubstring("--bin-dir")))
}

func ptpList(name string) string {
	return `{"cniVersion": "1.0.0", "name": "` + name + `", "plugins": [{"type": "ptp"}]}`
}

func writeFiles(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, text := range files {
		NewWithT(t).Expect(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755)).To(Succeed())
		NewWithT(t).Expect(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755)).To(Succeed())
	}
	return dir
}
