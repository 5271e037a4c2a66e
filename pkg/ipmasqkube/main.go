// Package ipmasqkube is the whole of ip-masq-kube.
package ipmasqkube

import (
	"os"

	"ip-masq/pkg/internal/entry/kube"
)

// Main runs the program and returns its exit status.
func Main() int { return kube.Main(os.Args[1:]) }
