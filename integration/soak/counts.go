package main

import (
	"fmt"
	"sync/atomic"
)

type counts struct {
	operations                          atomic.Int64
	adds, dels, checks, gcs, vanishings atomic.Int64
	reusedAddresses, flushes, reboots   atomic.Int64
	kills, killsUnderLock               atomic.Int64
	// Connections that overlap a flush are not judged, nor are failed calls.
	connections, unjudgedConnections, unjudgedCalls atomic.Int64
}

func (c *counts) String() string {
	return fmt.Sprintf(`  %d operations: %d ADD, %d DEL, %d CHECK, %d GC, %d deaths with no DEL, %d flushes
  %d addresses taken over from the dead, %d reboots
  %d calls killed, %d of them after they took the lock
  %d connections checked; during flushes, %d more were not judged and %d calls failed
`, c.operations.Load(), c.adds.Load(), c.dels.Load(), c.checks.Load(), c.gcs.Load(), c.vanishings.Load(), c.flushes.Load(),
		c.reusedAddresses.Load(), c.reboots.Load(), c.kills.Load(), c.killsUnderLock.Load(),
		c.connections.Load(), c.unjudgedConnections.Load(), c.unjudgedCalls.Load())
}
