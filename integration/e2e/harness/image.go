package harness

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing/fstest"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// Image is the name of an image that holds busybox. Its default command sleeps
// until SIGTERM, so it also serves as the pause image.
const Image = "localhost/busybox:e2e"

// ImageArchive writes [Image] on the host, for `ctr images import` or `podman
// load`, and returns the file's path.
func (h *Host) ImageArchive() string {
	GinkgoHelper()
	layer := tarOf(busyboxTree())
	config := fmt.Sprintf(`{
		"architecture": %q, "os": "linux",
		"config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap 'exit 0' TERM; sleep 86400 & wait"]},
		"rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}
	}`, runtime.GOARCH, sha256.Sum256(layer))
	manifest := fmt.Sprintf(`[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, Image)

	const path = "/var/lib/busybox-image.tar"
	h.WriteFile(path, string(tarOf(fstest.MapFS{
		"layer.tar":     {Data: layer, Mode: 0o644},
		"config.json":   {Data: []byte(config), Mode: 0o644},
		"manifest.json": {Data: []byte(manifest), Mode: 0o644},
	})))
	return path
}

func busyboxTree() fstest.MapFS {
	GinkgoHelper()
	path, err := exec.LookPath("busybox")
	Expect(err).NotTo(HaveOccurred())
	binary, err := os.ReadFile(path)
	Expect(err).NotTo(HaveOccurred())
	program, err := elf.NewFile(bytes.NewReader(binary))
	Expect(err).NotTo(HaveOccurred())
	Expect(program.Section(".interp")).To(BeNil(), "%s needs shared libraries; install busybox-static", path)
	applets, err := exec.Command(path, "--list").Output()
	Expect(err).NotTo(HaveOccurred())

	tree := fstest.MapFS{
		"bin": {Mode: fs.ModeDir | 0o755},
		"etc": {Mode: fs.ModeDir | 0o755},
		"tmp": {Mode: fs.ModeDir | fs.ModeSticky | 0o777},
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		tree["bin/"+applet] = &fstest.MapFile{Data: []byte("busybox"), Mode: fs.ModeSymlink | 0o777}
	}
	tree["bin/busybox"] = &fstest.MapFile{Data: binary, Mode: 0o755}
	return tree
}

func tarOf(tree fs.FS) []byte {
	GinkgoHelper()
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	Expect(writer.AddFS(tree)).To(Succeed())
	Expect(writer.Close()).To(Succeed())
	return archive.Bytes()
}
