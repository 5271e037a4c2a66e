package podman

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
)

func TestTheDropInKeepsEveryFolder(t *testing.T) {
	const link = "/usr/local/libexec/podman/netavark"
	usual := usualHelperDirs()
	for _, c := range []struct {
		name, conf, dropIn, real string
		// want is nil where the link needs no drop-in.
		want []string
	}{
		{"a distribution's build", "[engine]\n# helper_binaries_dir = [\"/opt\"]\n", "", "/usr/libexec/podman/netavark", nil},
		{"a list that has our folder first", "engine.helper_binaries_dir = ['/usr/local/libexec/podman/', '/srv/helpers']", "", "/srv/helpers/netavark", nil},
		{"an appended folder", "[engine]\nhelper_binaries_dir = ['/srv/helpers', {append = true}]", "", "/srv/helpers/netavark", nil},
		{"a build with its own folder", "", "", "/srv/lib/podman/netavark", append([]string{usual[0], "/srv/lib/podman", "$BINDIR/../libexec/podman"}, usual[1:]...)},
		{
			"the same, with a folder appended", "[engine]\nhelper_binaries_dir = ['/srv/dns', {append = true}]", "",
			"/srv/lib/podman/netavark", slices.Concat([]string{usual[0], "/srv/lib/podman", "$BINDIR/../libexec/podman"}, usual[1:], []string{"/srv/dns"}),
		},
		{
			"a list of the administrator's, saved on Windows", "\uFEFF[engine]\r\nhelper_binaries_dir = [\r\n  \"/srv/my \\\"helpers\\\"\", # ours\r\n  '$BINDIR/../lib',\r\n]\r\n", "",
			"/srv/lib/netavark", []string{usual[0], `/srv/my "helpers"`, "$BINDIR/../lib"},
		},
		{"a later drop-in", "[engine]\nhelper_binaries_dir = ['/srv/old']", "[engine]\nhelper_binaries_dir = ['/srv/new']", "/srv/new/netavark", []string{usual[0], "/srv/new"}},
	} {
		g, i := NewWithT(t), installation{Link: link, Prefix: prefix(t.TempDir())}
		dir := filepath.Dir(i.Prefix.dropIn())
		g.Expect(os.MkdirAll(dir, 0o755)).To(Succeed())
		g.Expect(os.WriteFile(dir+"/../containers.conf", []byte(c.conf), 0o644)).To(Succeed())
		g.Expect(os.WriteFile(dir+"/site.conf", []byte(c.dropIn), 0o644)).To(Succeed())

		text, err := i.dropInText(c.real, "")
		g.Expect(text == nil, err).To(Equal(c.want == nil), c.name)
		if text == nil {
			continue
		}
		g.Expect(os.WriteFile(i.Prefix.dropIn(), text, 0o644)).To(Succeed())
		search, err := readSearchPath(i.Prefix.files())
		g.Expect(search.dirs, err).To(Equal(c.want), c.name)
		g.Expect(search.leadsTo(link, c.real)).To(BeTrue(), c.name)
		g.Expect(i.dropInText(c.real, "")).To(Equal(text), "a second install")
	}
}
