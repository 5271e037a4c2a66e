// Package shim is the binary under the name iptables, first on the PATH of
// code that is not ours. It becomes the real one, but ends with its parent or
// after a time limit, and can leave out the comments that a kernel lacks.
package shim

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

const (
	// realPathVariable gives the shim the PATH that hides it.
	realPathVariable     = "IP_MASQ_REAL_PATH"
	keepCommentsVariable = "IP_MASQ_KEEP_COMMENTS"
	// go-iptables would wait for the xtables lock for ever.
	runLimit = 45 * time.Second
)

// Prepare fills dir with links to self, and returns the variables that make a
// process use them.
func Prepare(dir, self string, keepComments bool) (env []string, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	for _, f := range plan.Families() {
		link := filepath.Join(dir, xtables.Command(f))
		if target, _ := os.Readlink(link); target == self || xtables.LookPath(xtables.Command(f)) == "" {
			continue
		}
		temp := fmt.Sprintf("%s.%d", link, os.Getpid())
		if err := os.Symlink(self, temp); err != nil {
			return nil, err
		}
		if err := os.Rename(temp, link); err != nil {
			return nil, err
		}
	}
	env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), realPathVariable + "=" + strings.Join(xtables.SearchPath(), ":")}
	if keepComments {
		env = append(env, keepCommentsVariable+"=1")
	}
	return env, nil
}

// Is reports whether we were started as someone's iptables.
func Is(name string) bool {
	return (name == "iptables" || name == "ip6tables") && os.Getenv(realPathVariable) != ""
}

// Main becomes the real iptables. It returns only if it cannot.
func Main(name string) int {
	_ = os.Setenv("PATH", os.Getenv(realPathVariable))
	_ = os.Unsetenv(realPathVariable)
	path, args := xtables.LookPath(name), os.Args[1:]
	if os.Getenv(keepCommentsVariable) == "" {
		args = withoutComments(args)
	}
	// Both outlast the exec; the first only for the thread that makes it.
	runtime.LockOSThread()
	_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
	_, _ = unix.Setitimer(unix.ItimerReal, unix.MakeItimerval(0, runLimit))

	err := syscall.Exec(path, append([]string{path}, args...), os.Environ())
	fmt.Fprintf(os.Stderr, "ip-masq: running the real %s: %v\n", name, err)
	const cannotRun = 127
	return cannotRun
}

func withoutComments(args []string) []string {
	var kept []string
	for i := 0; i < len(args); i++ {
		isMatch := (args[i] == "-m" || args[i] == "--match") && i+1 < len(args) && args[i+1] == "comment"
		if isMatch || args[i] == "--comment" {
			i++
		} else {
			kept = append(kept, args[i])
		}
	}
	return kept
}
