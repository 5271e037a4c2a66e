package harness

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const commandTimeout = 2 * time.Minute

// Machine is what a [Host] and a [Guest] have in common: a place on the
// segment, and a way to run commands as root.
type Machine struct {
	Name  string
	Addr  string // 192.0.2.10 for an outside's first machine, then .11, …
	Addr6 string

	execute func(input string, argv []string) (stdout, stderr string, err error)
}

// Try runs a command and returns its trimmed stdout. An error quotes all that
// the command printed.
func (m *Machine) Try(argv ...string) (string, error) {
	return m.TryInput("", argv...)
}

// TryInput is Try with text on stdin.
func (m *Machine) TryInput(input string, argv ...string) (string, error) {
	stdout, stderr, err := m.execute(input, argv)
	if err != nil {
		err = fmt.Errorf("%s: %q: %w\n%s%s", m.Name, argv, err, stdout, stderr)
	}
	return strings.TrimSpace(stdout), err
}

// Run is Try for a command that must succeed.
func (m *Machine) Run(argv ...string) string {
	GinkgoHelper()
	out, err := m.Try(argv...)
	Expect(err).NotTo(HaveOccurred())
	return out
}

// Sh runs a script under `sh -eu`, with args as $1, $2, ….
func (m *Machine) Sh(script string, args ...string) string {
	GinkgoHelper()
	return m.Run(append([]string{"sh", "-euc", script, "sh"}, args...)...)
}

// WriteFile replaces a file by rename, making its folder.
func (m *Machine) WriteFile(path, content string) {
	GinkgoHelper()
	const script = `mkdir -p "$1" && cat >"$1/.$2.new" && mv "$1/.$2.new" "$1/$2"`
	_, err := m.TryInput(content, "sh", "-c", script, "sh", filepath.Dir(path), filepath.Base(path))
	Expect(err).NotTo(HaveOccurred())
}

// Under returns the same machine, with a launcher in front of every command.
func (m *Machine) Under(launcher string) *Machine {
	under := *m
	under.execute = func(input string, argv []string) (string, string, error) {
		return m.execute(input, append([]string{launcher}, argv...))
	}
	return &under
}

func (m *Machine) addressFor(destination netip.Prefix) string {
	if destination.Addr().Is6() {
		return m.Addr6
	}
	return m.Addr
}
