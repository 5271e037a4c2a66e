package podman

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	programName = "ip-masq"
	// realName is a link, beside our copy, to the netavark that podman had before.
	realName = "real-netavark"
)

// usualHelperDirs is podman's default helper_binaries_dir.
func usualHelperDirs() []string {
	return []string{"/usr/local/libexec/podman", "/usr/local/lib/podman", "/usr/libexec/podman", "/usr/lib/podman"}
}

func findReal() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	return realBeside(filepath.Dir(self))
}

// realBeside falls back on the usual folders, since an upgrade of netavark may move it.
func realBeside(home string) (string, error) {
	noted, _ := os.Readlink(filepath.Join(home, realName))
	candidates := []string{noted}
	for _, dir := range usualHelperDirs() {
		candidates = append(candidates, filepath.Join(dir, Name))
	}
	for _, path := range candidates {
		if isReal(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("the real netavark is neither at %q nor in podman's usual folders; install it, or run ip-masq uninstall --podman", noted)
}

func isReal(path string) bool {
	target, err := filepath.EvalSymlinks(path)
	return err == nil && filepath.IsAbs(path) && filepath.Base(target) != programName
}

// netavark is a call of the real one.
type netavark struct {
	path  string
	args  []string
	stdin []byte
}

type outcome struct {
	stdout []byte
	status int
}

func (n netavark) withVerb(verb string) netavark {
	n.args = slices.Clone(n.args)
	n.args[len(n.args)-2] = verb
	return n
}

// run has an error only if netavark did not end by itself. Its input and output are files
// in memory: the aardvark-dns that it starts could hold a pipe open.
func (n netavark) run() (outcome, error) {
	stdin, err := memoryFile(n.stdin)
	if err != nil {
		return outcome{}, err
	}
	defer func() { _ = stdin.Close() }()
	stdout, err := memoryFile(nil)
	if err != nil {
		return outcome{}, err
	}
	defer func() { _ = stdout.Close() }()

	cmd := exec.Command(n.path, n.args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, os.Stderr
	err = cmd.Run()
	if exit, ended := errors.AsType[*exec.ExitError](err); err != nil && (!ended || !exit.Exited()) {
		return outcome{}, fmt.Errorf("running %s: %w", n.path, err)
	}
	said, err := io.ReadAll(io.NewSectionReader(stdout, 0, math.MaxInt64))
	return outcome{said, cmd.ProcessState.ExitCode()}, err
}

func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate(Name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("making a file in memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), Name)
	if _, err := file.WriteAt(content, 0); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
