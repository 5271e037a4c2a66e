package cli

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// One reachable call of reflect's Method, as in a cobra template, makes the
// linker keep every exported method, and each container's start pays for them.
func TestTheLinkerCanDropUnusedMethods(t *testing.T) {
	g := NewWithT(t)
	// Without a compiler flag of its own, Go would repeat the dump at each later build of the binary.
	build := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-gcflags=-e", "-ldflags=-dumpdep", "-o", os.DevNull, "ip-masq/plugins/ip-masq")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	g.Expect(err).NotTo(HaveOccurred(), "%.2000s", output)
	g.Expect(strings.Count(string(output), "cli.Main")).NotTo(BeZero())
	for edge := range strings.Lines(string(output)) {
		g.Expect(edge).NotTo(ContainSubstring("<ReflectMethod>"))
	}
}
