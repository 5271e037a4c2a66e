package cli

import (
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// inFolderWith moves the test to a new folder that holds files.
func inFolderWith(t *testing.T, files map[string]string) {
	t.Helper()
	t.Chdir(t.TempDir())
	for name, text := range files {
		NewWithT(t).Expect(os.WriteFile(name, []byte(text), 0o600)).To(Succeed())
	}
}

func TestValidate(t *testing.T) {
	inFolderWith(t, map[string]string{
		"keep.yaml": "nonMasqueradeCIDRs:\n- 10.1.2.3/16\n",
		"masq.yaml": "masqueradeCIDRs: [10.1.0.0/16]\nsnat: {to: 192.0.2.9}",
	})
	g := NewWithT(t)
	g.Expect(runTool(t, "validate", "keep.yaml", "masq.yaml")).To(Equal(outcome{stdout: "" +
		`warning: keep.yaml:2: nonMasqueradeCIDRs[0] "10.1.2.3/16" has host bits set, and is read as 10.1.0.0/16` + "\n" +
		"ok: keep.yaml: 1 range kept, 0 masqueraded\n" +
		"ok: masq.yaml: 0 ranges kept, 1 masqueraded, 1 snat entry\n"}))

	together := runTool(t, "validate", ".", "none")
	g.Expect(together.status).To(Equal(1))
	g.Expect(together.stdout).To(HavePrefix("error: keep.yaml:2: 10.1.0.0/16 is in both"))
	g.Expect(together.stdout).To(ContainSubstring("\nerror: none: cannot be read: no such file"))
	g.Expect(runTool(t, "validate", "--strict", "keep.yaml").status).To(Equal(1))
	g.Expect(runTool(t, "validate", "--strict", "masq.yaml").status).To(Equal(0))
}

func TestValidateWarnsOfWhatHasNoEffect(t *testing.T) {
	for main, want := range map[string]string{
		`"type": "bridge", "ipam": {"subnet": "10.1.0.0/16"}`: "n.conflist:2: 10.1.2.0/24 in masqueradeCIDRs has no effect",
		`"type": "macvlan"`:                                   "n.conflist:1: packets leave a macvlan link",
		`"type": "ipvlan", "mode": "l3s"`:                     "ok:",
		`"type": "calico", "ipam": {"subnet": "10.1.0.0/16"}`: "ok:",
		`"type": "ptp", "ipam": {"ranges": [[{"subnet": "10.1.0.0/16"}, {"subnet": "10.2.0.0/16"}]]}`: "ok:",
	} {
		inFolderWith(t, map[string]string{"n.conflist": `{"cniVersion": "1.0.0", "name": "n", "plugins": [{` + main + "},\n" +
			`{"type": "ip-masq", "configPaths": [], "masqueradeCIDRs": ["10.1.2.0/24"]}]}`})
		got := runTool(t, "validate", "n.conflist")
		NewWithT(t).Expect(strings.TrimPrefix(got.stdout, "warning: ")).To(HavePrefix(want))
		NewWithT(t).Expect(got.status).To(Equal(0))
	}
}

func TestValidateAsJSON(t *testing.T) {
	inFolderWith(t, map[string]string{
		"n.conflist": `{"cniVersion": "1.0.0", "name": "n", "plugins": [{"type": "ptp"},` + "\n" + `{"type": "ip-masq", "backend": "pf"}]}`,
	})
	root := NewRoot()
	root.SetIn(strings.NewReader("colour: red"))
	got := runRoot(t, root, "validate", "--json", "n.conflist", "-")
	NewWithT(t).Expect(got.status).To(Equal(1))
	NewWithT(t).Expect(got.stdout).To(MatchJSON(`{"files": [
		{"file": "n.conflist", "kind": "conflist", "valid": false, "policyFiles": [], "warnings": [], "error": {"file": "n.conflist", "line": 2,
		 "message": "invalid backend \"pf\"", "remedy": "use auto, nftables, iptables, iptables-legacy or iptables-nft"}},
		{"file": "-", "kind": "policy", "valid": true, "policyFiles": ["stdin"],
		 "warnings": [{"file": "stdin", "line": 1, "message": "unknown key \"colour\" is ignored"}]}]}`))
}
