// Command ip-masq is a chained CNI plugin that decides, for each container,
// which destinations see its own address and which see the node's.
package main

import (
	"os"

	"ip-masq/pkg/ipmasq"
)

func main() { os.Exit(ipmasq.Main()) }
