// Command ip-masq-kube is the DaemonSet's link to the API server. It is a
// program of its own because client-go would slow every container's start.
package main

import (
	"os"

	"ip-masq/pkg/ipmasqkube"
)

func main() { os.Exit(ipmasqkube.Main()) }
