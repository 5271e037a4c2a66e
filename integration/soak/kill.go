package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"ip-masq/integration/lab"
)

// killAtRandom sends SIGKILL to the plugin alone, as a runtime's time-out does.
// With many workers a call spends most of its life waiting for the node lock, so
// most kills first wait until it has the lock. It reports whether this one did.
// The delay is up to 250 µs, doubled a random number of times.
func killAtRandom(process *lab.Process, random *rand.Rand, doublings int) (afterLock bool) {
	delay := time.Duration(random.Int64N(int64(250*time.Microsecond) << random.IntN(doublings)))
	if random.IntN(5) > 0 {
		for !process.Exited() && !afterLock {
			if afterLock = holdsLock(process.Pid()); !afterLock {
				time.Sleep(500 * time.Microsecond)
			}
		}
	}
	time.Sleep(delay)
	_ = process.Signal(syscall.SIGKILL) // it may have ended
	return afterLock
}

func holdsLock(pid int) bool {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", pid))
	for _, path := range descriptors {
		if info, _ := os.ReadFile(path); bytes.Contains(info, []byte("FLOCK")) {
			return true
		}
	}
	return false
}
