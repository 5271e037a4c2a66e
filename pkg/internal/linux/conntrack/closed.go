package conntrack

import "ip-masq/pkg/internal/linux/nfnetlink"

// isClosed reports whether both ends have finished a TCP or SCTP connection, or one has reset it.
func isClosed(attrs nfnetlink.Attrs) bool {
	// From nfnetlink_conntrack.h, nf_conntrack_tcp.h and nf_conntrack_sctp.h.
	const (
		attrProtoInfo, infoTCP, infoSCTP, infoState = 4, 1, 3, 1
		tcpLastAck, tcpTimeWait, tcpClose           = 6, 7, 8
		sctpClosed                                  = 1
	)
	info := attrs.Get(attrProtoInfo)
	switch info.Get(infoTCP).Get(infoState).Uint() {
	case tcpLastAck, tcpTimeWait, tcpClose:
		return true
	}
	return info.Get(infoSCTP).Get(infoState).Uint() == sctpClosed
}
