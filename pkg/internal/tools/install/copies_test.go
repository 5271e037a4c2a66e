package install

import (
	"log/slog"
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/input/conflist"
)

type report struct{ changes, notes, warnings []string }

func (r *report) Change(text, _ string)  { r.changes = append(r.changes, text) }
func (r *report) Note(text string)       { r.notes = append(r.notes, text) }
func (r *report) Warn(text string)       { r.warnings = append(r.warnings, text) }
func (r *report) Affected([]flows.Group) {}

// installerIn returns an Installer for a node that is all in dir, with dir/program to install.
func installerIn(t *testing.T, dir string) (Installer, *report) {
	t.Helper()
	binary, err := OpenBinary(dir + "/program")
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	t.Cleanup(binary.Close)
	r := &report{}
	return Installer{
		Layout: conflist.Layout{
			Runtimes: []conflist.Runtime{{ConfDir: dir + "/net.d", BinDirs: []string{dir + "/opt", dir + "/lib"}}},
			Podman:   conflist.Podman{Chosen: dir + "/chosen", Settings: []string{dir + "/*.toml"}},
		},
		WrapperDir: dir + "/wrapper", CopiesFile: dir + "/state/copies", DataDir: dir + "/data",
		Binary: binary, Report: r, Log: slog.New(slog.DiscardHandler),
	}, r
}

func TestUpgradeReplacesEveryCopyAndNothingElse(t *testing.T) {
	g := NewWithT(t)
	dir := writeFiles(t, map[string]string{
		"program": "old", "opt/ip-masq": "old", "wrapper/ip-masq": "old", "lib/ptp": "", "net.d/a.conflist": ptpList("a"),
	})
	older, _ := installerIn(t, dir)
	g.Expect(older.PlaceBinary(dir + "/unusual")).To(Succeed())
	g.Expect(os.WriteFile(dir+"/program", []byte("new"), 0o755)).To(Succeed())

	newer, r := installerIn(t, dir)
	g.Expect(newer.Upgrade()).To(Succeed())
	for _, folder := range []string{"/opt", "/wrapper", "/unusual"} {
		g.Expect(os.ReadFile(dir + folder + "/ip-masq")).To(BeEquivalentTo("new"))
	}
	g.Expect(dir + "/lib/ip-masq").NotTo(BeAnExistingFile())
	g.Expect(os.ReadFile(dir + "/net.d/a.conflist")).To(BeEquivalentTo(ptpList("a")))

	g.Expect(newer.Upgrade()).To(Succeed())
	g.Expect(r.changes).To(HaveLen(3))
	g.Expect(r.warnings).To(BeEmpty())
}

func TestInstallWarnsOfAPodmanOnNetavark(t *testing.T) {
	for _, c := range []struct {
		chosen, settings string
		warns            bool
	}{
		{"netavark", "# network_backend = \"cni\"\nnetwork_backend = \"\"", true},
		{"cni", "[network]\r\n  network_backend='netavark' # new\r\n", true},
		{"netavark", `network_backend = "cni"`, false},
		{"", "", false},
	} {
		g := NewWithT(t)
		dir := writeFiles(t, map[string]string{
			"program": "", "opt/ptp": "", "chosen": c.chosen, "containers.toml": c.settings,
			"net.d/87-podman.conflist": `{"cniVersion": "0.4.0", "name": "podman", "plugins": [{"type": "ptp"}, {"type": "ip-masq", "configPaths": []}]}`,
		})
		in, r := installerIn(t, dir)
		in.DryRun, in.DataDir = true, ""
		joins, err := in.plan()
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(in.checkJoin(joins[0])).To(Succeed())
		g.Expect(strings.Contains(strings.Join(r.warnings, ""), "netavark")).To(Equal(c.warns), "%+v", c)

		g.Expect(os.RemoveAll(dir + "/net.d")).To(Succeed())
		_, err = in.Install()
		g.Expect(strings.Contains(err.Error(), "netavark")).To(Equal(c.warns), "%+v", c)
	}
}
