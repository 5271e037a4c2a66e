package harness

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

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

func (h *Host) execute(input string, argv []string) (stdout, stderr string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var out, complaints strings.Builder
	cmd := h.Command(ctx, argv...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &out, &complaints
	err = cmd.Run()
	return out.String(), complaints.String(), err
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
