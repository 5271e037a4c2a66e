package conflist

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
)

func TestTheEntryMasqueradesLinkLocalOnlyWhereIPMasqDid(t *testing.T) {
	dir := writeFiles(t, map[string]string{"on": "FLANNEL_IPMASQ=true\n", "off": "FLANNEL_IPMASQ=false\n"})
	flannel := `"type": "flannel", "subnetFile": "` + dir
	for plugin, want := range map[string]bool{
		`"type": "bridge", "ipMasq": true`: true,
		`"type": "ptp", "IPMasq": true`:    true,
		`"type": "bridge"`:                 false,
		`"type": "calico"`:                 false,
		flannel + `/off"`:                  true,
		flannel + `/on"`:                   false,
		flannel + `/not-written-yet"`:      true,

		flannel + `/on", "delegate": {"ipMasq": true}`:   true,
		flannel + `/off", "delegate": {"ipMasq": false}`: false,
	} {
		g := NewWithT(t)
		entry := mustParse(t, `{"name": "a", "plugins": [{`+plugin+`}]}`).AutoEntry(config.DefaultDataDir)
		g.Expect(entry.setting("masquerade").Str).To(Equal("auto"))
		g.Expect(entry.setting("masqLinkLocal").Bool()).To(Equal(want), plugin)
	}
}

func TestACopyOfAnyListSortsFirstAndStandsForIt(t *testing.T) {
	for name, text := range lists {
		t.Run(name, func(t *testing.T) {
			g := NewWithT(t)
			dir := writeFiles(t, map[string]string{"10-a.conflist": text})
			original, err := Read(filepath.Join(dir, "10-a.conflist"))
			g.Expect(err).NotTo(HaveOccurred())
			made, err := original.Copy(PlainEntry(config.DefaultDataDir))
			g.Expect(err).NotTo(HaveOccurred())
			g.Expect(os.WriteFile(made.Path, []byte(made.Text), 0o644)).To(Succeed())

			g.Expect(filesIn(dir, Extension)).To(Equal([]string{made.Path, original.Path}))
			g.Expect(Layout{}.Paths(dir)).To(Equal([]string{made.Path}))
			g.Expect(made.Plugins()).To(HaveLen(len(original.Plugins()) + 1))
			g.Expect(made.Added()).To(HaveLen(1))
			g.Expect(made.IsCurrent()).To(BeTrue())
			g.Expect(os.WriteFile(original.Path, []byte(text+" "), 0o644)).To(Succeed())
			g.Expect(made.IsCurrent()).To(BeFalse())
		})
	}
}

func TestAFileThatOnlyHasACopysNameIsANetworkOfItsOwn(t *testing.T) {
	const list = `{"name": "a", "plugins": [{"type": "bridge"}]}`
	dir := writeFiles(t, map[string]string{"10-a.conflist": list, "10-a-ip-masq.conflist": list})
	NewWithT(t).Expect(Layout{}.Paths(dir)).To(HaveLen(2))
}
