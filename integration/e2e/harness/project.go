package harness

import (
	"os"
	"path/filepath"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// ProjectPath returns the absolute path of a file in the checkout, which hosts
// see at the same path. The file must exist.
func ProjectPath(relative string) string {
	GinkgoHelper()
	path := filepath.Join(projectRoot(), relative)
	Expect(path).To(BeAnExistingFile(), "`make e2e` builds and installs what the specs need")
	return path
}

// ProjectFile returns the content of a file in the checkout.
func ProjectFile(relative string) string {
	GinkgoHelper()
	content, err := os.ReadFile(ProjectPath(relative))
	Expect(err).NotTo(HaveOccurred())
	return string(content)
}

func projectRoot() string {
	GinkgoHelper()
	dir, err := os.Getwd()
	Expect(err).NotTo(HaveOccurred())
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	Fail("no go.mod above the working directory; run the specs inside the checkout")
	return ""
}
