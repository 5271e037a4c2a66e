package nodelock

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// describeHolder asks the kernel first, since a holder that is not ip-masq
// leaves no note. The kernel hides holders in other PID namespaces.
func describeHolder(file *os.File, note string) string {
	notedPID, purpose, _ := strings.Cut(note, " ")
	pid := holderPID(file)
	if pid == "" || pid == notedPID {
		if note == "" {
			return "an unknown process"
		}
		return fmt.Sprintf("process %s (ip-masq %q)", notedPID, purpose)
	}
	command, _ := os.ReadFile("/proc/" + pid + "/comm")
	return fmt.Sprintf("process %s (%q)", pid, strings.TrimSpace(string(command)))
}

func holderPID(file *os.File) string {
	var stat unix.Stat_t
	if unix.Fstat(int(file.Fd()), &stat) != nil {
		return ""
	}
	device := fmt.Sprintf("%02x:%02x", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	inode := fmt.Sprintf(":%d", stat.Ino)
	locks, _ := os.ReadFile("/proc/locks")
	for line := range strings.Lines(string(locks)) {
		// "1: FLOCK ADVISORY WRITE 4711 fe:00:1234 0 EOF"; a waiter has "->" first.
		f := strings.Fields(line)
		if len(f) <= 5 || f[1] != "FLOCK" || f[4] == "0" || !strings.HasSuffix(f[5], inode) {
			continue
		}
		// On btrfs and overlayfs, stat names another device than this list does.
		if f[5] == device+inode || hasOpen(f[4], file) {
			return f[4]
		}
	}
	return ""
}

func hasOpen(pid string, file *os.File) bool {
	ours, err := file.Stat()
	if err != nil {
		return false
	}
	descriptors, _ := filepath.Glob("/proc/" + pid + "/fd/*")
	return slices.ContainsFunc(descriptors, func(path string) bool {
		theirs, err := os.Stat(path)
		return err == nil && os.SameFile(ours, theirs)
	})
}
