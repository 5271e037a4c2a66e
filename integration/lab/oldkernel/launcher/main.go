// Command launcher runs a program as on a kernel before Linux 4.20:
//
//	launcher PROGRAM [ARG...]
package main

import (
	"log"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"ip-masq/integration/lab/oldkernel"
)

func main() {
	if len(os.Args) < 2 {
		log.Fatalf("usage: %s PROGRAM [ARG...]", os.Args[0])
	}
	path, err := exec.LookPath(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	runtime.LockOSThread()
	if err := oldkernel.RefuseStrictChecking(); err != nil {
		log.Fatal(err)
	}
	log.Fatal(syscall.Exec(path, os.Args[1:], os.Environ()))
}
