package atomicfile

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"
)

func TestAReaderKeepsTheVersionThatItOpened(t *testing.T) {
	inFolder := func(path string, data []byte) error {
		folder, err := os.Open(filepath.Dir(path))
		if err != nil {
			return err
		}
		defer func() { _ = folder.Close() }()
		return WriteIn(folder, filepath.Base(path), data)
	}
	for _, write := range []func(string, []byte) error{Write, WriteSynced, inFolder} {
		g, path := NewWithT(t), filepath.Join(t.TempDir(), "new", "file")
		g.Expect(Write(path, []byte("the first"))).To(Succeed())
		reader, err := os.Open(path)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(os.WriteFile(path+TempSuffix, []byte("what a kill left"), 0o600)).To(Succeed())

		g.Expect(write(path, []byte("next"))).To(Succeed())
		g.Expect(io.ReadAll(reader)).To(BeEquivalentTo("the first"))
		g.Expect(reader.Close()).To(Succeed())
		g.Expect(os.ReadFile(path)).To(BeEquivalentTo("next"))
		g.Expect(os.ReadDir(filepath.Dir(path))).To(HaveLen(1))
	}
}

func TestAFailedWriteNamesTheFileAndKeepsIt(t *testing.T) {
	g, path := NewWithT(t), filepath.Join(t.TempDir(), "file")
	g.Expect(Write(path, []byte("whole"))).To(Succeed())
	g.Expect(os.Mkdir(path+TempSuffix, 0o700)).To(Succeed())
	g.Expect(Write(path, []byte("next"))).To(MatchError(ContainSubstring(path)))
	g.Expect(os.ReadFile(path)).To(BeEquivalentTo("whole"))
}
