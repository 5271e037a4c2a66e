package harness

import (
	"os"
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const reportedLogLines = 40

// Daemon is a background process on a host. It ends with the host at the latest.
type Daemon struct {
	host *Host
	pid  string // as the host sees it
	boot int
	log  string
}

// Start runs a command in the background. Its output is appended to a log
// called name, whose end is shown when the spec fails.
func (h *Host) Start(name string, argv ...string) *Daemon {
	GinkgoHelper()
	log := filepath.Join(h.disk, name+".log")
	const script = `log=$1; shift; command -v "$1" >/dev/null || { echo "$1: not found" >&2; exit 127; }
		setsid "$@" >>"$log" 2>&1 </dev/null & echo $!`
	return &Daemon{host: h, pid: h.Sh(script, append([]string{log}, argv...)...), boot: h.boots, log: log}
}

// Stop sends SIGTERM and waits for the process to end.
func (d *Daemon) Stop() {
	GinkgoHelper()
	d.end("TERM")
}

// Kill is Stop with SIGKILL.
func (d *Daemon) Kill() {
	GinkgoHelper()
	d.end("KILL")
}

func (d *Daemon) end(signal string) {
	GinkgoHelper()
	Expect(d.Running()).To(BeTrue(), "%s had already ended", filepath.Base(d.log))
	d.host.Sh(`kill -s "$1" "$2"`, signal, d.pid)
	Eventually(d.Running, "60s", "100ms").Should(BeFalse())
}

// Running reports whether the process is still there.
func (d *Daemon) Running() bool {
	return d.boot == d.host.boots && exists("/proc/"+d.host.pid()+"/root/proc/"+d.pid)
}

// Log returns all that has been written under the daemon's name.
func (d *Daemon) Log() string {
	content, _ := os.ReadFile(d.log) // absent until the process has started
	return string(content)
}

func (h *Host) reportLogs() {
	logs, _ := filepath.Glob(filepath.Join(h.disk, "*.log"))
	for _, log := range logs {
		lines := strings.Split((&Daemon{log: log}).Log(), "\n")
		tail := lines[max(0, len(lines)-reportedLogLines):]
		GinkgoWriter.Printf("--- %s: end of %s\n%s\n", h.Name, filepath.Base(log), strings.Join(tail, "\n"))
	}
}
