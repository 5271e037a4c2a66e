package flowlog

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
)

func linesOf(g Gomega, path string) (lines []string) {
	r, err := Open(path)
	g.Expect(err).NotTo(HaveOccurred())
	defer r.Close()
	g.Expect(r.Lines(time.Time{}, func(line []byte) bool {
		lines = append(lines, strings.TrimSpace(string(line)))
		return true
	})).To(Succeed())
	return lines
}

func TestTheNewestLinesStayInOrderWithinTheLimit(t *testing.T) {
	g, dir := NewWithT(t), t.TempDir()
	link := filepath.Join(t.TempDir(), "link")
	g.Expect(os.Symlink(filepath.Join(dir, "log"), link)).To(Succeed())
	f := File{Path: link}
	defer f.Close()
	const lineLen = 10_000
	written := 0
	for _, limit := range []int64{4 << 20, 1 << 20} {
		for range 600 {
			written++
			g.Expect(f.Append(fmt.Appendf(nil, "%*d\n", lineLen-1, written), limit)).To(Succeed())
			var size int64
			entries, _ := os.ReadDir(dir)
			for _, entry := range entries {
				info, _ := entry.Info()
				size += info.Size()
			}
			g.Expect(size).To(BeNumerically("<=", limit))
		}
		lines := linesOf(g, link)
		g.Expect(len(lines) * lineLen).To(BeNumerically(">", limit*3/4))
		for i, line := range lines {
			g.Expect(line).To(Equal(strconv.Itoa(written - len(lines) + 1 + i)))
		}
	}
}

func TestATornLineSpoilsNoOtherAndARemovedFileComesBack(t *testing.T) {
	g, f := NewWithT(t), File{Path: filepath.Join(t.TempDir(), "log")}
	defer f.Close()
	g.Expect(os.WriteFile(f.Path, []byte("whole\nto"), 0o600)).To(Succeed())
	g.Expect(f.Append([]byte("next\n"), 1<<20)).To(Succeed())
	g.Expect(linesOf(g, f.Path)).To(Equal([]string{"whole", "to", "next"}))

	g.Expect(os.RemoveAll(filepath.Dir(f.Path))).To(Succeed())
	g.Expect(f.Append([]byte("again\n"), 1<<20)).To(Succeed())
	g.Expect(linesOf(g, f.Path)).To(Equal([]string{"again"}))
	g.Expect(os.Stat(f.Path)).To(HaveField("Mode()", os.FileMode(0o600)))
}

func TestALogHasOneWriter(t *testing.T) {
	g, path := NewWithT(t), filepath.Join(t.TempDir(), "log")
	first, second := File{Path: path}, File{Path: path}
	defer second.Close()
	g.Expect(first.Append([]byte("first\n"), 1<<20)).To(Succeed())
	g.Expect(second.Append([]byte("refused\n"), 1<<20)).To(MatchError(ContainSubstring("another process")))
	first.Close()
	g.Expect(second.Append([]byte("second\n"), 1<<20)).To(Succeed())
	g.Expect(linesOf(g, path)).To(Equal([]string{"first", "second"}))
}
