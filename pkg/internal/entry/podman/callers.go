package podman

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"ip-masq/pkg/internal/tools/install"
)

// caller is a podman process. Each looks for netavark once, when it starts.
type caller struct {
	pid  int
	args []string
}

// findCallers leaves out those of other network namespaces, as in containers.
func findCallers() (callers []caller) {
	own, _ := os.Readlink("/proc/self/ns/net")
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if name, _ := os.ReadFile(dir + "/comm"); string(name) != "podman\n" {
			continue
		}
		if namespace, _ := os.Readlink(dir + "/ns/net"); namespace != own {
			continue
		}
		pid, _ := strconv.Atoi(filepath.Base(dir))
		line, _ := os.ReadFile(dir + "/cmdline")
		callers = append(callers, caller{pid, strings.Split(string(line), "\x00")})
	}
	return callers
}

// lastingCallers gives those that run now a moment to end.
func lastingCallers() []caller {
	const patience, pause = 3 * time.Second, 100 * time.Millisecond
	for start := time.Now(); ; time.Sleep(pause) {
		callers := findCallers()
		if len(callers) == 0 || time.Since(start) > patience {
			return callers
		}
	}
}

func warnOfServices(in install.Installer) {
	for _, c := range findCallers() {
		if slices.Contains(c.args, "system") && slices.Contains(c.args, "service") {
			in.Report.Warn(fmt.Sprintf("podman's API service, process %d, goes on calling the real netavark, so containers that it starts get no policy. Restart it, and then run install --podman again.", c.pid))
		}
	}
}
