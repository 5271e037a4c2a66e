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
