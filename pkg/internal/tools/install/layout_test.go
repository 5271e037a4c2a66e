package install

import (
	"os"
	"testing"

	. "github.com/onsi/gomega"
)

func TestTheUsualPathsAreFound(t *testing.T) {
	g := NewWithT(t)
	dir := writeFiles(t, map[string]string{
		"net.d/00-loopback.conf":    `{"name": "lo", "type": "loopback"}`,
		"net.d/05-old.conflist.bak": "not read",
		"net.d/10-pods.conflist":    lists["minified"],
		"net.d/87-other.conflist":   lists["several versions"],
		"opt/ptp":                   "",
		"lib/ptp":                   "",
		"libexec/bridge":            "",
		"k3s/ptp":                   "",
	})
	g.Expect(os.Symlink("opt", dir+"/alias")).To(Succeed())
	layout := Layout{Runtimes: []Runtime{
		{dir + "/absent", []string{dir + "/k3s"}},
		{dir + "/net.d", []string{dir + "/opt", dir + "/alias", dir + "/libexec", dir + "/lib"}},
	}}

	file, err := layout.findConflist("")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(file.path).To(Equal(dir + "/net.d/10-pods.conflist"))
	g.Expect(layout.findBinDirs("", file)).To(Equal([]string{dir + "/opt", dir + "/lib"}))

	layout.Runtimes = []Runtime{{dir + "/absent", []string{dir + "/libexec"}}}
	g.Expect(layout.findConflist("")).Error().To(MatchError(ContainSubstring("name one with --conflist")))
	g.Expect(layout.findBinDirs("", file)).Error().To(MatchError(ContainSubstring("--bin-dir")))
}
