package sockets

import (
	"os"
	"strings"
	"syscall"

	"ip-masq/pkg/internal/linux/netns"
)

// Usage is what the programs in a network namespace have open.
type Usage struct {
	// InUse is set if there is any IP socket.
	InUse       bool
	Connections []Connection
}

// UsageOf looks into the namespace at a path. One that cannot be entered has nothing open.
func UsageOf(path string) (u Usage) {
	namespace, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return u
	}
	defer func() { _ = namespace.Close() }()
	_ = netns.Do(namespace, func() (err error) {
		// A listing walks the sockets of the whole machine, and the counters do not.
		u.InUse = countsAny("sockstat") || countsAny("sockstat6")
		if u.InUse {
			u.Connections, err = Connections()
		}
		return err
	})
	return u
}

// countsAny reads lines such as "UDP6: inuse 2".
func countsAny(file string) bool {
	text, _ := os.ReadFile("/proc/thread-self/net/" + file)
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		if len(words) < 3 {
			continue
		}
		kind := strings.TrimRight(words[0], "6:")
		if (kind == "TCP" || kind == "UDP") && words[2] != "0" {
			return true
		}
	}
	return false
}
