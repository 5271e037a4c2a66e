// Command shim stands in for an old iptables; see package oldiptables.
package main

import (
	"fmt"
	"os"
	"runtime"

	"ip-masq/integration/e2e/oldiptables"
)

// Only the first thread has the parent-death signal that the caller may have
// asked for, so that one must do the exec.
func init() { runtime.LockOSThread() }

func main() {
	status, err := oldiptables.Run(os.Args)
	if err != nil {
		fmt.Fprintln(os.Stderr, "old iptables shim:", err)
		status = 1
	}
	os.Exit(status)
}
