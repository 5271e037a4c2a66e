package nft

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Queue hands the packet to the process that reads a queue, or drops it if none does.
func (e Exprs) Queue(number uint16) Exprs {
	return e.add("queue", attrs{}.Put(unix.NFTA_QUEUE_NUM, binary.BigEndian.AppendUint16(nil, number)))
}

// QueueByTarget is Queue by iptables' NFQUEUE, for a kernel without nft_queue. The bridge family cannot use it.
func (e Exprs) QueueByTarget(number uint16) Exprs {
	const revision, size = 3, 8
	// struct xt_NFQ_info_v3: the first queue, how many there are, and flags.
	info := binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(make([]byte, 0, size), number), 1)
	return e.add("target", attrs{}.PutText(unix.NFTA_TARGET_NAME, "NFQUEUE").PutUint32(unix.NFTA_TARGET_REV, revision).Put(unix.NFTA_TARGET_INFO, info[:size]))
}
