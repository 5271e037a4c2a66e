package nft

import "golang.org/x/sys/unix"

// Bytes loads a constant.
func (e Exprs) Bytes(data ...byte) Exprs { return e.immediate(unix.NFT_REG_1, value(data)) }

// OriginalSource loads the address from which the packet's connection was opened.
func (e Exprs) OriginalSource(ipv6 bool) Exprs {
	const source4, source6, original = 19, 21, 0 // NFT_CT_SRC_IP and NFT_CT_SRC_IP6
	key := uint32(source4)
	if ipv6 {
		key = source6
	}
	return e.add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, key).PutUint32(unix.NFTA_CT_DREG, unix.NFT_REG_1).Put(unix.NFTA_CT_DIRECTION, []byte{original}))
}

// StoreSource makes what was loaded the packet's source, and mends its checksums.
func (e Exprs) StoreSource(ipv6 bool) Exprs {
	store := attrs{}.PutUint32(unix.NFTA_PAYLOAD_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_PAYLOAD_BASE, unix.NFT_PAYLOAD_NETWORK_HEADER).
		PutUint32(unix.NFTA_PAYLOAD_CSUM_FLAGS, unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR)
	if ipv6 {
		return e.add("payload", store.PutUint32(unix.NFTA_PAYLOAD_OFFSET, 8).PutUint32(unix.NFTA_PAYLOAD_LEN, 16))
	}
	return e.add("payload", store.PutUint32(unix.NFTA_PAYLOAD_OFFSET, 12).PutUint32(unix.NFTA_PAYLOAD_LEN, 4).
		PutUint32(unix.NFTA_PAYLOAD_CSUM_TYPE, unix.NFT_PAYLOAD_CSUM_INET).PutUint32(unix.NFTA_PAYLOAD_CSUM_OFFSET, 10))
}

// FromLocal matches if the source is one of the node's addresses.
func (e Exprs) FromLocal() Exprs {
	return e.fib(unix.NFT_FIB_RESULT_ADDRTYPE, unix.NFTA_FIB_F_SADDR).Equals(Number(unix.RTN_LOCAL)...)
}
