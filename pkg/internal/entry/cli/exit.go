package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
)

const (
	exitFine    = 0
	exitFailure = 1
	exitUsage   = 2
)

// errFaultFound ends a command with status 1 and no further message: its
// report has already named the fault.
var errFaultFound = errors.New("a fault was found")

// usageError ends a command with status 2.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usageErrorf(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// failure is an error from a command's own work. cobra's errors have no type,
// so whatever is not a failure is wrong usage.
type failure struct{ error }

func (e failure) Unwrap() error { return e.error }

func markFailures(cmd *cobra.Command) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			err := run(cmd, args)
			if err == nil || errors.As(err, new(usageError)) {
				return err
			}
			return failure{err}
		}
	}
	for _, child := range cmd.Commands() {
		markFailures(child)
	}
}

// reportOutcome prints err, if there is one, and returns the exit status.
func reportOutcome(stderr io.Writer, cmd *cobra.Command, err error) int {
	if err == nil {
		return exitFine
	}
	if errors.Is(err, errFaultFound) {
		return exitFailure
	}
	status, message := exitFailure, safeLines(strings.TrimSpace(err.Error()))
	switch {
	case !errors.As(err, new(failure)):
		status = exitUsage
		message += fmt.Sprintf("\nRun '%s --help' for usage.", cmd.CommandPath())
	case errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0:
		message += "\nRun it as root, for example with sudo."
	}
	_, _ = fmt.Fprintf(stderr, "%s %s\n", colorsFor(stderr).red("error:"), message)
	return status
}

// needNetAdmin refuses a command that reads or changes the kernel's rules or
// flows when the process may not.
func needNetAdmin(cmd *cobra.Command) error {
	if !hasCapability(unix.CAP_NET_ADMIN) {
		return fmt.Errorf("'%s' needs CAP_NET_ADMIN: run it as root, for example with sudo", cmd.CommandPath())
	}
	return nil
}

// hasCapability is for the first 32.
func hasCapability(capability int) bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	return unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<capability) != 0
}
