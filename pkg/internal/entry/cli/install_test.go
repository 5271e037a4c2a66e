package cli

import (
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func TestInstallRefusesFlagsThatContradictEachOther(t *testing.T) {
	for args, want := range map[string]string{
		"install --nomad --conflist x":   "[conflist nomad]",
		"uninstall --nomad --conflist x": "[conflist nomad]",
		"install --nomad --data-dir /x":  "takes no --data-dir",
		"install --conflist=":            "--conflist is empty",
		"install --all --conflist x":     "[all conflist]",
		"install --upgrade --all":        "[all upgrade]",
		"install --bin-dir=":             "--bin-dir is empty",
	} {
		got := runTool(t, append(strings.Fields(args), "--dry-run")...)
		NewWithT(t).Expect(got.status).To(Equal(2), args)
		NewWithT(t).Expect(got.stderr).To(ContainSubstring(want))
	}
}

func TestInstallRefusesALonePluginThatNoRuntimeWouldLoad(t *testing.T) {
	for _, name := range []string{"net.conflist", "net.CONF"} {
		g, dir := NewWithT(t), t.TempDir()
		g.Expect(os.WriteFile(dir+"/"+name, []byte(`{"cniVersion": "1.0.0", "name": "a", "type": "ptp"}`), 0o644)).To(Succeed())
		got := runTool(t, "install", "--dry-run", "--conflist", dir+"/"+name, "--bin-dir", dir)
		g.Expect(got.status).To(Equal(1))
		g.Expect(got.stderr).To(ContainSubstring("ends in .conf"))
	}
}

func TestTheWrapperNeverTakesARealPluginsPlace(t *testing.T) {
	g, dir := NewWithT(t), t.TempDir()
	g.Expect(os.WriteFile(dir+"/portmap", []byte("real"), 0o755)).To(Succeed())
	got := runTool(t, "install", "--nomad", "--bin-dir", dir)
	g.Expect(got.status).To(Equal(1))
	g.Expect(got.stderr).To(ContainSubstring("needs a folder of its own"))
	g.Expect(os.ReadDir(dir)).To(HaveLen(1))
}

// They must read a conflist alike.
func TestInstallAndValidateAgree(t *testing.T) {
	const ptp, ours = `{"type": "ptp"}`, `{"type": "ip-masq", "configPaths": [], "dataDir": "DIR"}`
	for _, c := range []struct{ versions, plugins, dropIn, fault string }{
		{`"cniVersions": ["0.4.0", "1.0.0"]`, ptp + "," + ours, "", ""},
		{`"cniVersion": "1.2.0", "cniVersions": ["1.1.0"]`, ptp + "," + ours, "", ""},
		{`"cniVersion": "1.0.0"`, ptp, ours, ""},
		{`"cniVersions": ["0.2.0"]`, ptp + "," + ours, "", "invalid cniVersion"},
		{`"cniVersion": "0.2.0", "cniVersions": ["1.0.0"]`, ptp + "," + ours, "", "invalid cniVersion"},
		{`"cniVersion": "1.0.0"`, ours + "," + ptp, "", "is the first plugin"},
		{`"cniVersion": "1.0.0"`, `{"type": "loopback"},` + ours + "," + ptp, "", "is the first plugin"},
		{`"cniVersion": "1.0.0"`, ptp + "," + ours + "," + ours, "", "twice"},
		{`"cniVersion": "1.0.0"`, ptp + "," + ours, ours, "twice"},
		{`"cniVersion": "1.0.0"`, ptp + "," + strings.Replace(ours, "{", `{"sweep": 2, `, 1), "", `invalid sweep "2"`},
	} {
		g, dir := NewWithT(t), t.TempDir()
		text := `{"name": "agreed", ` + c.versions + `, "plugins": [` + c.plugins + `]}`
		g.Expect(os.WriteFile(dir+"/n.conflist", []byte(strings.ReplaceAll(text, "DIR", dir)), 0o644)).To(Succeed())
		if c.dropIn != "" {
			g.Expect(os.Mkdir(dir+"/agreed", 0o755)).To(Succeed())
			g.Expect(os.WriteFile(dir+"/agreed/nat.conf", []byte(strings.ReplaceAll(c.dropIn, "DIR", dir)), 0o644)).To(Succeed())
		}
		status := 0
		if c.fault != "" {
			status = 1
		}
		for _, got := range []outcome{
			runTool(t, "validate", dir+"/n.conflist"),
			runTool(t, "install", "--dry-run", "--conflist", dir+"/n.conflist", "--bin-dir", dir),
		} {
			g.Expect(got.status).To(Equal(status), "%s: %+v", text, got)
			g.Expect(got.stdout + got.stderr).To(ContainSubstring(c.fault))
		}
	}
}

func TestInstallWarnsOfAListThatNoRuntimeWouldLoad(t *testing.T) {
	for name, warns := range map[string]bool{"net.conflist": false, "net.CONFLIST": true, "net.conf": true} {
		g, dir := NewWithT(t), t.TempDir()
		g.Expect(os.WriteFile(dir+"/"+name, []byte(`{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ptp"}]}`), 0o644)).To(Succeed())
		got := runTool(t, "install", "--dry-run", "--conflist", dir+"/"+name, "--bin-dir", dir, "--data-dir", dir)
		g.Expect(strings.Contains(got.stderr, "Runtimes skip a file named "+name)).To(Equal(warns), got.stderr)
	}
}
