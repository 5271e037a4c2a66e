package harness

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const commandTimeout = 2 * time.Minute

// Command prepares a command that runs on the host, as root. Its PATH has
// /opt/cni/bin and the programs from conda-forge after the usual folders.
func (h *Host) Command(ctx context.Context, argv ...string) *exec.Cmd {
	var leaves []string
	for _, group := range h.cgroups {
		leaves = append(leaves, group.leaf())
	}
	enter := []string{"nsenter", "--target", h.pid(), "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup", "--"}
	return inCgroups(ctx, leaves, append(enter, argv...)...)
}

// Try runs a command and returns its trimmed stdout. An error quotes all that
// the command printed.
func (h *Host) Try(argv ...string) (string, error) {
	return h.TryInput("", argv...)
}

// TryInput is Try with text on stdin.
func (h *Host) TryInput(input string, argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := h.Command(ctx, argv...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	err := cmd.Run()
	if err != nil {
		err = fmt.Errorf("%s: %q: %w\n%s%s", h.Name, argv, err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}

// Run is Try for a command that must succeed.
func (h *Host) Run(argv ...string) string {
	GinkgoHelper()
	out, err := h.Try(argv...)
	Expect(err).NotTo(HaveOccurred())
	return out
}

// Sh runs a script under `sh -eu`, with args as $1, $2, ….
func (h *Host) Sh(script string, args ...string) string {
	GinkgoHelper()
	return h.Run(append([]string{"sh", "-euc", script, "sh"}, args...)...)
}

// WriteFile replaces a file on the host by rename, making its folder.
func (h *Host) WriteFile(path, content string) {
	GinkgoHelper()
	const script = `mkdir -p "$1" && cat >"$1/.$2.new" && mv "$1/.$2.new" "$1/$2"`
	_, err := h.TryInput(content, "sh", "-c", script, "sh", filepath.Dir(path), filepath.Base(path))
	Expect(err).NotTo(HaveOccurred())
}

// inCgroups prepares a command that joins the given groups before it runs.
func inCgroups(ctx context.Context, groups []string, argv ...string) *exec.Cmd {
	const script = `while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"`
	args := append([]string{"-euc", script, "sh"}, groups...)
	cmd := exec.CommandContext(ctx, "sh", append(append(args, "--"), argv...)...)
	cmd.Env = []string{
		"HOME=/var/home",
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/cni/bin:" +
			filepath.Join(projectRoot(), ".cache/conda/bin"),
	}
	// A child that the command left behind may hold its output open.
	cmd.WaitDelay = 5 * time.Second
	return cmd
}
