package facts

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
)

var (
	web          = PodID{UID: "uid-1", Namespace: "shop", Name: "web-0"}
	near, remote = netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:2::/64")
)

func filled(t *testing.T, s Cluster) *Writer {
	g := NewWithT(t)
	w, err := s.Writer()
	g.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(w.Close)
	g.Expect(w.SetPods(map[PodID]Labels{web: {"app": "web"}})).To(Succeed())
	g.Expect(w.SetNamespaces(map[string]Labels{"shop": nil})).To(Succeed())
	g.Expect(w.SetNode("here", Labels{"zone": "a"})).To(Succeed())
	g.Expect(w.SetRanges(&Ranges{Pods: []netip.Prefix{remote, near}})).To(Succeed())
	return w
}

func TestUnknownIsNotEmpty(t *testing.T) {
	g, s := NewWithT(t), Store{t.TempDir()}.Cluster()
	g.Expect(s.Namespace("shop")).To(BeNil())
	g.Expect(s.Ranges()).To(BeNil())
	g.Expect(s.HasWriter()).To(BeFalse())
	filled(t, s)
	g.Expect(s.HasWriter()).To(BeTrue())
	g.Expect(s.Namespace("shop")).To(Equal(Labels{}))
	g.Expect(s.Namespace("../node")).To(BeNil())
	g.Expect(s.Pod(PodID{UID: "uid-2", Namespace: "shop", Name: "web-0"})).To(BeNil())
	g.Expect(s.Pod(PodID{Name: strings.Repeat("x", 500)})).To(BeNil())
	g.Expect(s.Ranges()).To(And(HaveField("Pods", []netip.Prefix{near, remote}), HaveField("Nodes", BeEmpty())))
}

func TestTheSameAgainWritesNothing(t *testing.T) {
	g, s := NewWithT(t), Store{t.TempDir()}.Cluster()
	w := filled(t, s)
	stamp := s.Stamp()
	g.Expect(w.SetPods(map[PodID]Labels{web: {"app": "web"}})).To(Succeed())
	g.Expect(w.SetRanges(&Ranges{Pods: []netip.Prefix{near, remote, near}})).To(Succeed())
	g.Expect(s.Stamp()).To(Equal(stamp))

	path := s.path(podsFolder, web.fileName())
	before, err := os.Stat(path)
	g.Expect(err).NotTo(HaveOccurred())
	w.Close()
	filled(t, s)
	g.Expect(os.Stat(path)).To(Satisfy(func(after os.FileInfo) bool { return os.SameFile(before, after) }))
}

func TestABadFileIsAnErrorUntilTheNextWriterMendsIt(t *testing.T) {
	for text, want := range map[string]string{
		"":                              "damaged",
		"\x00\x00":                      "damaged",
		`{"version":1}`:                 "damaged",
		`{"version":1,"pods":["10.0.0`:  "damaged",
		`{"version":2,"labels":7}`:      "format version 2",
		strings.Repeat(" ", maxBytes+1): "larger than 8 MiB",
		`{"version":1,"pods":[""],"nodes":[],"labels":null}`: "damaged",
	} {
		g, s := NewWithT(t), Store{t.TempDir()}.Cluster()
		filled(t, s).Close()
		for _, path := range []string{s.path(podsFolder, web.fileName()), s.path(rangesFile)} {
			g.Expect(os.WriteFile(path, []byte(text), 0o600)).To(Succeed())
		}
		g.Expect(s.Pod(web)).Error().To(MatchError(ContainSubstring(want)))
		g.Expect(s.Ranges()).Error().To(MatchError(ContainSubstring(want)))
		filled(t, s)
		g.Expect(s.Pod(web)).To(Equal(Labels{"app": "web"}))
		g.Expect(s.Ranges()).To(HaveField("Pods", HaveLen(2)))
	}
}

func TestAFreshWishForRangesIsKept(t *testing.T) {
	g, s := NewWithT(t), Store{t.TempDir()}.Cluster()
	g.Expect(s.ReleaseRanges(0)).To(Succeed())
	g.Expect(s.WantRanges()).To(Succeed())
	g.Expect(s.ReleaseRanges(time.Hour)).To(Succeed())
	g.Expect(s.RangesWanted()).To(BeTrue())
	g.Expect(s.ReleaseRanges(0)).To(Succeed())
	g.Expect(s.RangesWanted()).To(BeFalse())
}

func FuzzFiles(f *testing.F) {
	f.Add(encodeLabels(web, Labels{"app": "web"}))
	f.Add(encodeRanges(Ranges{Pods: []netip.Prefix{near}, Nodes: []netip.Prefix{remote}}))
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, data []byte) {
		g := NewWithT(t)
		g.Expect(os.WriteFile(path, data, 0o600)).To(Succeed())
		labels, err := readLabels(path)
		g.Expect(labels == nil).To(Equal(err != nil))
		ranges, err := readRanges(path)
		if g.Expect(ranges == nil).To(Equal(err != nil)); err == nil {
			g.Expect(append(ranges.Pods, ranges.Nodes...)).To(Or(BeEmpty(), HaveEach(Satisfy(IsUsable))))
		}
	})
}
