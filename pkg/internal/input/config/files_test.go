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

func TestLoadConflist(t *testing.T) {
	g := NewWithT(t)
	dir := folder(t, "p=nonMasqueradeCIDRs: 10.2.0.0/16")
	file := File{Name: "n.conf", Data: []byte(`{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		{"type": "bridge", "ipam": {"subnet": "10.9.0.0/24", "ranges": [[{"subnet": "fd00::/64"}]], "routes": [{"dst": "10.8.0.0/15"}]}},
		{"type": "ip-masq", "capabilities": {}, "configPaths": ["` + dir + `"],
		 "nonMasqueradeCIDRs": ["10.1.0.0/16"]}]}`)}
	g.Expect(IsConflist(file)).To(BeTrue())
	g.Expect(IsConflist(File{Name: "p.json", Data: []byte(`{"snat": []}`)})).To(BeFalse())
	got, err := LoadConflist(file)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(got.Warnings).To(BeEmpty())
	g.Expect(shown(got.Settings.Base.Network.Keep)).To(Equal("10.1.0.0/16 10.2.0.0/16"))
	g.Expect(Place(got.Settings.Base.Network.Keep[0].Origin)).To(Equal("n.conf:4"))
	g.Expect(got.Subnets).To(Equal(prefixes("10.9.0.0/24", "fd00::/64")))
	g.Expect(got.Routes).To(Equal(prefixes("10.8.0.0/15")))
}

func TestBadConflists(t *testing.T) {
	const head, ptp, ours = `{"cniVersion": "1.0.0", "name": "n", "plugins": [`, `{"type": "ptp"}`, `{"type": "ip-masq"}`
	for text, want := range map[string]string{
		"":                                     "c:1: not valid JSON",
		head + ptp + ",\n]}":                   "c:2: not valid JSON",
		"\ufeff" + ours:                        "no byte-order mark",
		head + ptp + "]}":                      "ip-masq install --conflist c",
		head + ours + "]}":                     "is the first plugin",
		head + "1," + ours + "," + ours + "]}": "in the list twice",
		`{"name": "../x"}`:                     `invalid name "../x"`,
		`{"name": "n", "cniVersion": "0.2"}`:   `invalid cniVersion "0.2"`,
		head + ptp + ",\n" + `{"type": "ip-masq", "sweep": 2}]}`: `c:2: invalid sweep "2"`,
	} {
		_, err := LoadConflist(File{Name: "c", Data: []byte(text)})
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)))
		checkRefusal(t, err)
	}
}
