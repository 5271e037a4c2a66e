package cli

import (
	"errors"
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
)

type outcome struct {
	status         int
	stdout, stderr string
}

// runTool runs the tool as a user would, and returns what they would see.
func runTool(t *testing.T, args ...string) outcome {
	t.Helper()
	return runRoot(t, NewRoot(), args...)
}

func runRoot(t *testing.T, root *cobra.Command, args ...string) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	status := execute(t.Context(), root, args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func TestNoArgumentsPrintsTheVersionThenHelp(t *testing.T) {
	g := NewWithT(t)
	got := runTool(t)
	g.Expect(got.status).To(Equal(0))
	g.Expect(got.stdout).To(HavePrefix("ip-masq version 0.0.0-dev\n"))
	g.Expect(got.stdout).To(ContainSubstring("Available Commands:"))
}

func TestVersion(t *testing.T) {
	g := NewWithT(t)
	g.Expect(runTool(t, "version")).To(Equal(outcome{stdout: "ip-masq version 0.0.0-dev\n"}))
	g.Expect(runTool(t, "--version")).To(Equal(outcome{stdout: "ip-masq version 0.0.0-dev\n"}))
	g.Expect(runTool(t, "version", "--json", "--data-dir", "/x").stdout).To(ContainSubstring(`"version": "0.0.0-dev"`))
}

func TestWrongUsageExitsWith2(t *testing.T) {
	for args, want := range map[string]string{
		"versin":             "Did you mean this?\n\tversion",
		"version --jsn":      "unknown flag: --jsn\nRun 'ip-masq version --help'",
		"version extra":      `"extra"`,
		"version --data-dir": "needs an argument",
	} {
		g := NewWithT(t)
		got := runTool(t, strings.Fields(args)...)
		g.Expect(got.status).To(Equal(2), args)
		g.Expect(got.stderr).To(ContainSubstring(want))
		g.Expect(got.stdout).To(BeEmpty())
	}
}

func TestExitStatusFollowsTheCommandsError(t *testing.T) {
	for err, want := range map[error]outcome{
		errFaultFound:               {status: 1},
		errors.New("pod \x1b[2Jx"):  {status: 1, stderr: "error: pod \\x1b[2Jx\n"},
		usageErrorf("bad port 0x1"): {status: 2, stderr: "error: bad port 0x1\nRun 'ip-masq try --help' for usage.\n"},
	} {
		root := NewRoot()
		root.AddCommand(&cobra.Command{Use: "try", RunE: func(*cobra.Command, []string) error { return err }})
		NewWithT(t).Expect(runRoot(t, root, "try")).To(Equal(want))
	}
}

func TestCompletion(t *testing.T) {
	g := NewWithT(t)
	g.Expect(runTool(t, "completion", "bash").stdout).To(ContainSubstring("__start_ip-masq"))
	g.Expect(runTool(t, "__complete", "vers").stdout).To(HavePrefix("version\t"))
}

func TestTableAlignsAndKeepsNamesAsText(t *testing.T) {
	rows := newTable("NAME", "ADDRESS")
	rows.add("büro", "10.0.0.2")
	rows.add("a\tb\n\x1b\u202e\xff", "")
	var out strings.Builder
	g := NewWithT(t)
	g.Expect(rows.print(&out)).To(Succeed())
	g.Expect(out.String()).To(Equal(`NAME                   ADDRESS
büro                   10.0.0.2
a\tb\n\x1b\u202e\xff   -
`))
}

func TestColorOnlyOnATerminal(t *testing.T) {
	g := NewWithT(t)
	t.Setenv("NO_COLOR", "")
	t.Setenv("TERM", "xterm")
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	g.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(func() { _ = terminal.Close() })
	file, err := os.Create(t.TempDir() + "/out")
	g.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(func() { _ = file.Close() })

	g.Expect(colorsFor(terminal).red("x")).To(Equal("\x1b[31mx\x1b[0m"))
	g.Expect(colorsFor(file).red("x")).To(Equal("x"))
	t.Setenv("NO_COLOR", "1")
	g.Expect(colorsFor(terminal).red("x")).To(Equal("x"))
}
