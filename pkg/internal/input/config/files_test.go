package config

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	. "github.com/onsi/gomega"
)

// folder makes files from "name=content" and links from "name->target".
func folder(t *testing.T, entries ...string) string {
	t.Helper()
	g, dir := NewWithT(t), t.TempDir()
	for _, entry := range entries {
		if name, target, isLink := strings.Cut(entry, "->"); isLink {
			g.Expect(os.Symlink(target, filepath.Join(dir, name))).To(Succeed())
			continue
		}
		name, content, _ := strings.Cut(entry, "=")
		g.Expect(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700)).To(Succeed())
		g.Expect(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600)).To(Succeed())
	}
	return dir
}

func listing(t *testing.T, dir string, paths ...string) []string {
	t.Helper()
	files, err := ReadFiles(paths)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	var entries []string
	for _, file := range files {
		entries = append(entries, strings.TrimPrefix(file.Name, dir+"/")+"="+string(file.Data))
	}
	return entries
}

func TestFilesComeInNameOrderWithoutLeftovers(t *testing.T) {
	dir := folder(t, "d/30=c", "d/10.yaml=a", "e/20.json=b", "d/sub/x=no",
		"d/.hidden=no", "d/10.yaml~=no", "d/#10.yaml#=no", "d/10.yaml.bak=no", "d/10.yaml.dpkg-old=no", "d/10.yaml.rpmnew=no")
	NewWithT(t).Expect(listing(t, dir, dir+"/d", dir+"/e/20.json", dir+"/d/30")).To(Equal([]string{"d/10.yaml=a", "e/20.json=b", "d/30=c"}))
}

func TestAMountedConfigMapReadsAsItsFilesOnce(t *testing.T) {
	// In mid-update: ..data has moved on, and the visible links have not.
	dir := folder(t, "..v1/config=old", "..v1/gone=old", "..v2/config=new", "..v2/added=new", "local=mine",
		"..data->..v2", "config->..data/config", "gone->..data/gone")
	NewWithT(t).Expect(listing(t, dir, dir)).To(Equal([]string{"added=new", "config=new", "local=mine"}))
}

func TestAMissingPathIsAWarning(t *testing.T) {
	g := NewWithT(t)
	files, err := ReadFiles([]string{t.TempDir() + "/none"})
	g.Expect(err).NotTo(HaveOccurred())
	source, err := ParseFiles(files)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(source.Warnings).To(ConsistOf(HaveField("Message", "named in configPaths, but does not exist")))
}

func TestUnreadableFiles(t *testing.T) {
	g := NewWithT(t)
	pipes, huge := t.TempDir(), folder(t, "huge=")
	g.Expect(syscall.Mkfifo(pipes+"/pipe", 0o600)).To(Succeed())
	g.Expect(os.Truncate(huge+"/huge", 1<<32)).To(Succeed())
	for path, want := range map[string]string{
		pipes:                          "pipe: not a regular file",
		huge:                           "huge: the configuration is larger than 8 MiB",
		folder(t, "a->nowhere"):        "a: cannot be read: no such file",
		folder(t, "b->nowhere") + "/b": "b: cannot be read: no such file",
		folder(t, "new\nline->x"):      `new\nline": cannot be read`,
	} {
		_, err := ReadFiles([]string{path})
		g.Expect(err).To(MatchError(ContainSubstring(want)))
		checkRefusal(t, err)
	}
}

func TestEntryPaths(t *testing.T) {
	g := NewWithT(t)
	g.Expect(EntryPaths([]byte(`{"snat": 7}`))).To(Equal([]string{"/etc/cni/ip-masq.d"}))
	g.Expect(EntryPaths([]byte(`{"configpaths": ["/a,b/", "/c"]}`))).To(Equal([]string{"/a,b", "/c"}))
	g.Expect(EntryPaths([]byte(`{"configPaths": []}`))).To(BeEmpty())
	_, err := EntryPaths([]byte(`{"configPaths": ["etc"]}`))
	g.Expect(err).To(MatchError(ContainSubstring(`invalid configPaths[0] "etc"`)))
}
