package revisions

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
)

// The fixture is a dataDir as the first release left it: two containers, whose
// entries name /srv/policy, where site.yaml stood.
const fixture = "../testdata"

func releasedSite(t *testing.T) (site, []*records.Record) {
	s, dir := newSite(t), t.TempDir()
	s.Expect(os.CopyFS(dir, os.DirFS(fixture+"/released"))).To(Succeed())
	s.Store = Open(dir)
	all, unreadable, err := records.Store{Dir: dir}.All()
	s.Expect(err).NotTo(HaveOccurred())
	s.Expect(unreadable).To(BeEmpty())
	s.Expect(all).To(HaveLen(2))
	return s, all
}

func TestAReleasedPolicyOpensWhole(t *testing.T) {
	s, all := releasedSite(t)
	text, err := os.ReadFile(fixture + "/site.yaml")
	s.Expect(err).NotTo(HaveOccurred())
	for _, record := range all {
		want, err := parse(record.Entry, false, textsOf([]config.File{{Name: "/srv/policy/site.yaml", Data: text}}))
		s.Expect(err).NotTo(HaveOccurred())
		got, err := s.anew().Get(record.Revision)
		s.Expect(err).NotTo(HaveOccurred())
		s.Expect(got.SameInput(want)).To(BeTrue())

		want.named("")
		s.Expect(got.Warnings).To(And(HaveLen(1), Equal(want.Warnings)))
		s.Expect(got.Settings.Files).To(ConsistOf(HaveField("Name", "/srv/policy/site.yaml")))
		got.Settings.Files, want.Settings.Files = nil, nil
		s.Expect(got.Settings).To(Equal(want.Settings))
	}
}

func TestAReleasedLastGoodPolicyServesANewEntry(t *testing.T) {
	s, _ := releasedSite(t)
	s.put("site.yaml", "nonMasqueradeCIDRs: [")
	r := s.add("pods", "")
	s.Expect(r.Fault).To(HaveOccurred())

	// Nothing of the old files is needed any more, nor any cache.
	s.Expect(s.Prune(nil)).To(Succeed())
	s.Expect(os.Remove(s.cachePath(r.ID))).To(Succeed())
	s.Expect(filepath.Glob(s.Dir + "/*.policy")).To(HaveLen(1))
	s.Expect(kept(s.add("pods", `,"nonMasqueradeCIDRs":"10.9.0.1"`))).To(Equal([]string{"10.9.0.1/32", "10.240.0.0/16", "fd00:240::/32"}))
}

// A new key changes the cache's layout, and nothing else that is stored.
func TestACacheOfAnotherLayoutLosesNothing(t *testing.T) {
	s := newSite(t)
	s.put("a", "nonMasqueradeCIDRs: [10.1.0.0/16]")
	running := s.add("pods", "")
	s.put("a", "nonMasqueradeCIDRs: [10.2.0.0/16]")
	s.add("pods", "")
	s.put("a", "nonMasqueradeCIDRs: [")

	caches, _ := filepath.Glob(s.Dir + "/*.cache")
	s.Expect(caches).To(HaveLen(2))
	for _, path := range caches {
		s.Expect(os.WriteFile(path, seal([]byte("ip-masq cache 0\n\x02")), 0o600)).To(Succeed())
	}
	own, err := s.anew().Get(running.ID)
	s.Expect(err).NotTo(HaveOccurred())
	s.Expect(own.Settings).To(Equal(running.Settings))
	s.Expect(kept(s.add("pods", ""))).To(Equal([]string{"10.2.0.0/16"}))
}

func TestAReleasedPolicyOwnsUpToTheLinesThatItLacks(t *testing.T) {
	s, all := releasedSite(t)
	text, err := os.ReadFile(fixture + "/site.yaml")
	s.Expect(err).NotTo(HaveOccurred())
	fresh, err := parse(all[0].Entry, false, textsOf([]config.File{{Name: "/srv/policy/site.yaml", Data: text}}))
	s.Expect(err).NotTo(HaveOccurred())
	released, err := s.Get(all[0].Revision)
	s.Expect(err).NotTo(HaveOccurred())
	s.Expect(fresh.Values()).NotTo(ContainElement(HaveField("From", config.FromUnknownFile)))
	s.Expect(released.Values()).To(And(ContainElement(HaveField("From", config.FromUnknownFile)), HaveLen(len(fresh.Values()))))
	for i, got := range released.Values() {
		want := fresh.Values()[i]
		if got.From == config.FromUnknownFile {
			s.Expect(want.From).To(Equal(config.FromFile))
			want = config.Value{Key: want.Key, Text: want.Text, From: config.FromUnknownFile}
		}
		s.Expect(got).To(Equal(want))
	}
}
