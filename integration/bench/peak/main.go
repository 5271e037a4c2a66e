// Command peak runs a command and prints its peak memory in KiB. A child's
// figure starts at its parent's size, so the parent must be as small as this.
package main

import (
	"log"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

func main() {
	cmd := exec.Command(os.Args[1], os.Args[2:]...)
	cmd.Stdin, cmd.Stderr = os.Stdin, os.Stderr
	if err := cmd.Run(); err != nil {
		log.Fatal(err)
	}
	if usage, ok := cmd.ProcessState.SysUsage().(*syscall.Rusage); ok {
		_, _ = os.Stdout.WriteString(strconv.Itoa(int(usage.Maxrss)))
	}
}
