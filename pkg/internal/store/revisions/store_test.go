package revisions

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/store/records"
)

// site is a store and a folder of policy files.
type site struct {
	*WithT
	*Store
	policies string
}

func newSite(t *testing.T) site {
	return site{WithT: NewWithT(t), Store: Open(t.TempDir()), policies: t.TempDir()}
}

func (s site) put(name, text string) {
	s.Expect(os.WriteFile(filepath.Join(s.policies, name), []byte(text), 0o600)).To(Succeed())
}

func (s site) entry(more string) []byte {
	return fmt.Appendf(nil, `{"configPaths": [%q]%s}`, s.policies, more)
}

// anew returns the store as the next process finds it.
func (s site) anew() *Store { return Open(filepath.Dir(s.Dir)) }

// add does with the store what an ADD does.
func (s site) add(network, more string) *Revision {
	r, err := s.anew().Current(network, s.entry(more), false)
	s.Expect(err).NotTo(HaveOccurred())
	s.Expect(s.MarkGood(network, r)).To(Succeed())
	return r
}

func kept(r *Revision) (ranges []string) {
	for _, item := range r.Settings.Base.Network.Keep {
		ranges = append(ranges, item.Prefix.String())
	}
	return ranges
}

func TestTheSecondAddParsesNothing(t *testing.T) {
	s := newSite(t)
	s.put("a", "nonMasqueradeCIDRs: [10.1.0.1/16]")
	_, err := s.anew().Current("pods", s.entry(""), false)
	s.Expect(err).NotTo(HaveOccurred())
	s.Expect(s.Dir).NotTo(BeADirectory(), "Current writes nothing")

	first := s.add("pods", "")
	written, _ := os.Stat(s.revisionPath(first.ID))
	second := s.add("pods", "")
	s.Expect([]bool{first.Fresh, second.Fresh}).To(Equal([]bool{true, false}))
	s.Expect(second.Settings).To(Equal(first.Settings))
	s.Expect(second.Warnings).To(And(HaveLen(1), Equal(first.Warnings)))
	now, _ := os.Stat(s.revisionPath(first.ID))
	s.Expect(os.SameFile(written, now)).To(BeTrue())
}

func TestEveryInputChangesTheID(t *testing.T) {
	s := newSite(t)
	s.put("a", "sweep: yes")
	ids := map[string]bool{s.add("pods", "").ID: true, s.add("pods", `,"sweep":true`).ID: true}
	s.put("a", "sweep: off")
	ids[s.add("pods", "").ID] = true
	s.Expect(os.Rename(s.policies+"/a", s.policies+"/b")).To(Succeed())
	ids[s.add("pods", "").ID] = true
	wrapped, err := s.anew().Current("pods", s.entry(""), true)
	s.Expect(err).NotTo(HaveOccurred())
	ids[wrapped.ID] = true
	s.Expect(ids).To(HaveLen(5))
}

func TestTheLastGoodPolicyStays(t *testing.T) {
	for text, fault := range map[string]string{
		"":                          "a: the file is suddenly empty",
		"# ranges of the\n":         "a: the file is suddenly empty",
		"nonMasqueradeCIDRs: [10.1": "not valid YAML",
		"masqueradeCIDRs: 10.9.0.1": "is in both",
	} {
		s := newSite(t)
		const own = `,"nonMasqueradeCIDRs":"10.9.0.1"`
		s.put("a", "")
		s.Expect(s.add("pods", own).Fault).NotTo(HaveOccurred(), "empty from the start")
		s.put("a", "nonMasqueradeCIDRs: [10.1.0.0/16]")
		good := s.add("pods", own)

		s.put("a", text)
		for range 2 {
			r := s.add("pods", own)
			s.Expect(r.Fault).To(MatchError(ContainSubstring(fault)))
			s.Expect(r.ID).To(Equal(good.ID))
		}
		edited := s.add("pods", `,"nonMasqueradeCIDRs":"10.9.0.1,10.9.0.2"`)
		s.Expect(edited.Fault).To(HaveOccurred())
		s.Expect(kept(edited)).To(Equal([]string{"10.9.0.1/32", "10.9.0.2/32", "10.1.0.0/16"}))

		s.put("a", "{}")
		mended := s.add("pods", own)
		s.Expect(mended.Fault).NotTo(HaveOccurred())
		s.Expect(kept(mended)).To(Equal([]string{"10.9.0.1/32"}))
	}
}

func TestWhatTheLastGoodPolicyDoesNotCover(t *testing.T) {
	s := newSite(t)
	s.put("a", "nonMasqueradeCIDRs: [10.1.0.0/16]")
	s.add("pods", "")
	_, err := s.anew().Current("pods", s.entry(`,"sweep":"x"`), false)
	s.Expect(err).To(MatchError(ContainSubstring(`conflist: invalid sweep "x"`)))

	s.put("a", "\nmasquerade: 9")
	_, err = s.anew().Current("another", s.entry(""), false)
	s.Expect(err).To(MatchError(ContainSubstring(`/a:2: invalid masquerade "9"`)))

	s.Expect(os.Remove(s.policies + "/a")).To(Succeed())
	s.Expect(kept(s.add("pods", ""))).To(BeEmpty(), "deleting a file is meant")
}

func TestATornRevisionIsParsedAfreshAndRewritten(t *testing.T) {
	s := newSite(t)
	s.put("a", "nonMasqueradeCIDRs: [10.1.0.0/16]")
	id := s.add("pods", "").ID
	whole, _ := os.ReadFile(s.revisionPath(id))
	flipped := bytes.Replace(whole, []byte(`"name":"/`), []byte(`"name":"!`), 1)
	for _, torn := range [][]byte{nil, whole[:len(magic)], whole[:len(whole)-1], make([]byte, len(whole)), flipped} {
		s.Expect(os.WriteFile(s.revisionPath(id), torn, 0o600)).To(Succeed())
		s.Expect(os.WriteFile(s.cachePath(id), torn, 0o600)).To(Succeed())
		s.Expect(os.WriteFile(s.networkPath("pods"), nil, 0o600)).To(Succeed())
		s.Expect(s.anew().Get(id)).Error().To(MatchError(ErrTorn))
		s.Expect(kept(s.add("pods", ""))).To(Equal([]string{"10.1.0.0/16"}))
		s.Expect(s.anew().LastGood("pods")).To(HaveField("ID", id))
	}
	s.Expect(os.Remove(s.cachePath(id))).To(Succeed())
	s.Expect(os.WriteFile(s.revisionPath(id), []byte(magic+"3\n"), 0o600)).To(Succeed())
	s.Expect(s.anew().Get(id)).Error().To(MatchError(ContainSubstring(`format version "3"`)))
	s.Expect(s.anew().Get("../lock")).Error().To(MatchError(fs.ErrNotExist))
}

func TestPrune(t *testing.T) {
	s := newSite(t)
	s.Expect(s.Prune(nil)).To(Succeed())
	unused, used := s.add("b", `,"yieldMark":1`), s.add("b", `,"yieldMark":2`)
	latest, other := s.add("b", ""), s.add("a", `,"yieldMark":3`)
	leftover := s.revisionPath(used.ID) + atomicfile.TempSuffix
	s.Expect(os.WriteFile(leftover, nil, 0o600)).To(Succeed())
	s.Expect(s.Prune([]*records.Record{{Revision: used.ID}})).To(Succeed())
	s.Expect(leftover).NotTo(BeAnExistingFile())
	s.Expect(s.anew().Get(unused.ID)).Error().To(MatchError(fs.ErrNotExist))
	for _, r := range []*Revision{used, latest, other} {
		s.Expect(s.anew().Get(r.ID)).To(HaveField("Entry", r.Entry))
	}
	s.Expect(s.Networks()).To(Equal([]string{"a", "b"}))

	s.Expect(s.MarkGood("b", unused)).To(Succeed())
	s.Expect(s.anew().LastGood("b")).To(HaveField("ID", unused.ID), "pruned between Current and MarkGood")
}
