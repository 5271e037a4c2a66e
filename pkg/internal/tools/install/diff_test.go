package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
)

func TestTheDiffAppliesWithGit(t *testing.T) {
	for _, text := range []string{
		`{"name": "a",` + "\n" + `"type": "ptp"}`,
		ptpList("a"),
		"\n{\n\t\"name\": \"a\",\n\t\"plugins\": [\n\t\t{\n\t\t\t\"type\": \"ptp\"\n\t\t}\n\t],\n\t\"b\": 1,\n\t\"c\": 1,\n\t\"d\": 1\n}\n\n",
		"{\n  \"name\": \"a\",\n  \"plugins\": [\n    {\"type\": \"ptp\"}\n  ]\n}",
	} {
		g, dir := NewWithT(t), t.TempDir()
		list, err := conflist.Parse("net", text)
		g.Expect(err).NotTo(HaveOccurred())
		edited, err := list.With(conflist.PlainEntry(config.DefaultDataDir))
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(os.WriteFile(filepath.Join(dir, "net"), []byte(text), 0o644)).To(Succeed())
		apply := exec.CommandContext(t.Context(), "git", "apply")
		apply.Dir, apply.Stdin = dir, strings.NewReader(unifiedDiff("a/net", text, "b/net", edited.Text))
		output, err := apply.CombinedOutput()
		g.Expect(err).NotTo(HaveOccurred(), "%s", output)
		g.Expect(os.ReadFile(filepath.Join(dir, "net"))).To(BeEquivalentTo(edited.Text))
	}
}
