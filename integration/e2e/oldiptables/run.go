package oldiptables

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const realBinary = "/usr/sbin/xtables-legacy-multi"

// Run acts as the program named by argv[0] and returns its exit status. If the
// real program is to run, it replaces this process, so that a signal meant for
// iptables reaches it.
func Run(argv []string) (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}
	folder := Folder(filepath.Dir(self))
	settings, err := folder.settings()
	if err != nil {
		return 1, err
	}
	program, args := filepath.Base(argv[0]), argv[1:]
	switch {
	case program == RivalName:
		return 1, runRival(folder)
	case settings.OnlyFor != "" && settings.OnlyFor != callerName():
		return 1, runAsToday(program, args)
	default:
		return runAs(settings.Release, folder, Call{Program: program, Args: args})
	}
}

func callerName() string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", os.Getppid())) // it may have been killed
	return filepath.Base(path)
}

func runAsToday(program string, args []string) error {
	if !strings.HasSuffix(program, "-save") {
		if _, err := BothLocks.take(forever); err != nil {
			return err
		}
	}
	return execReal(program, args)
}

func runAs(release Release, folder Folder, call Call) (int, error) {
	read := release.read(call.Program, call.Args)
	if read.version {
		_, err := fmt.Printf("%s v%s\n", call.Program, release)
		return 0, err
	}
	if read.complaint != "" {
		fmt.Fprintln(os.Stderr, read.complaint)
	}
	call.Complaint = read.complaint
	if read.status != 0 {
		return read.status, folder.record(call)
	}

	if call.IsRestore() {
		script, err := replayableStdin()
		if err != nil {
			return 1, err
		}
		call.Idle = script == ""
		if complaint := release.checkScript(call.Program, script); complaint != "" {
			fmt.Fprintln(os.Stderr, complaint)
			call.Complaint = complaint
			return 2, folder.record(call)
		}
	}

	if _, err := read.takes.take(read.patience); errors.Is(err, errBusy) {
		fmt.Fprintln(os.Stderr, "Another app is currently holding the xtables lock. Perhaps you want to use the -w option?")
		return 4, nil
	} else if err != nil {
		return 1, err
	}
	call.Held = heldBy(os.Getpid(), os.Getppid())
	if err := folder.record(call); err != nil {
		return 1, err
	}
	return 1, execReal(call.Program, read.args)
}

// replayableStdin reads stdin to its end, and leaves a copy in its place.
func replayableStdin() (string, error) {
	script, err := io.ReadAll(os.Stdin)
	if err != nil {
		return "", err
	}
	fd, err := unix.MemfdCreate("stdin", unix.MFD_CLOEXEC)
	if err != nil {
		return "", err
	}
	if _, err := unix.Pwrite(fd, script, 0); err != nil {
		return "", err
	}
	return string(script), unix.Dup3(fd, unix.Stdin, 0)
}

func execReal(program string, args []string) error {
	env, err := privateLockEnv()
	if err != nil {
		return err
	}
	return unix.Exec(realBinary, append([]string{program}, args...), env)
}

// privateLockEnv returns an environment in which the real program, which always
// locks, locks a file that no one else has.
func privateLockEnv() ([]string, error) {
	fd, err := unix.MemfdCreate("lock", 0)
	return []string{fmt.Sprintf("XTABLES_LOCKFILE=/proc/self/fd/%d", fd)}, err
}
