// Package ipmasq is the whole program.
package ipmasq

import (
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/entry/cli"
	"ip-masq/pkg/internal/entry/cni"
	"ip-masq/pkg/internal/entry/podman"
	"ip-masq/pkg/internal/entry/wrapper"
	"ip-masq/pkg/internal/rules/shim"
)

// Main runs as a wrapper, the plugin or the operator's tool, according to the
// process's name and environment, and returns the exit status.
func Main() int {
	switch name := filepath.Base(os.Args[0]); {
	case wrapper.Wraps(name):
		return wrapper.Main(name)
	case name == podman.Name:
		return podman.Main(os.Args[1:])
	case shim.Is(name):
		return shim.Main(name)
	case os.Getenv("CNI_COMMAND") != "":
		return cni.Main()
	}
	return cli.Main(os.Args[1:])
}
