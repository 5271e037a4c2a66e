package main

import (
	"fmt"
	"sync/atomic"
)

type counts struct {
	operations                          atomic.Int64
	adds, dels, checks, gcs, vanishings atomic.Int64
	reusedAddresses, flushes, reboots   atomic.Int64
	restores, syncs, killedSyncs        atomic.Int64
	kills, killsUnderLock               atomic.Int64
	leakedLeases, movedIDs, reusedPorts atomic.Int64
	portmapCalls, portmapRetries        atomic.Int64
	portsReached, datagramsResent       atomic.Int64
	// Connections that overlap a flush are not judged, nor are failed calls.
	connections, unjudgedConnections, unjudgedCalls atomic.Int64
}

func (c *counts) String() string {
	return fmt.Sprintf(`  %d operations: %d ADD, %d DEL, %d CHECK, %d GC, %d deaths with no DEL, %d flushes
  %d restores of old rules during an ADD; %d syncs, %d of them killed
  %d addresses taken over from the dead, %d reboots
  %d leases left by the dead, %d IDs back at a new address with no DEL, %d host ports taken over from another dead ID
  %d calls of portmap, %d of them failed and were tried again; %d connections to a host port reached its owner, and %d datagrams were sent again
  %d calls killed, %d of them after they took the lock
  %d connections checked; during flushes and restores, %d more were not judged and %d calls failed
`, c.operations.Load(), c.adds.Load(), c.dels.Load(), c.checks.Load(), c.gcs.Load(), c.vanishings.Load(), c.flushes.Load(),
		c.restores.Load(), c.syncs.Load(), c.killedSyncs.Load(),
		c.reusedAddresses.Load(), c.reboots.Load(), c.leakedLeases.Load(), c.movedIDs.Load(), c.reusedPorts.Load(),
		c.portmapCalls.Load(), c.portmapRetries.Load(), c.portsReached.Load(), c.datagramsResent.Load(), c.kills.Load(), c.killsUnderLock.Load(),
		c.connections.Load(), c.unjudgedConnections.Load(), c.unjudgedCalls.Load())
}
