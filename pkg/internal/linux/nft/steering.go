package nft

import (
	"encoding/binary"
	"strings"

	"golang.org/x/sys/unix"
)

// The expressions of rules that choose a packet's way.

// MetaIIFKind is from linux/netfilter/nf_tables.h. x/sys/unix has no name for it.
const MetaIIFKind = 26

// Number returns a mark or another of the kernel's own numbers as it compares them.
func Number(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

// Name returns an interface's name or kind as the kernel compares it. It may end in *.
func Name(pattern string) []byte {
	name, wild := strings.CutSuffix(pattern, "*")
	if !wild {
		name += strings.Repeat("\x00", unix.IFNAMSIZ-len(name))
	}
	return []byte(name)
}

// Bits matches if the number that was loaded has the value in the mask's bits.
func (e Exprs) Bits(mask, value uint32) Exprs { return e.Mask(Number(mask)).Equals(Number(value)...) }

func (e Exprs) setMeta(key uint32) Exprs {
	return e.add("meta", attrs{}.PutUint32(unix.NFTA_META_KEY, key).PutUint32(unix.NFTA_META_SREG, unix.NFT_REG_1))
}

// SetMark gives the mask's bits of the packet's mark a value.
func (e Exprs) SetMark(mask, value uint32) Exprs {
	return e.Meta(unix.NFT_META_MARK).bitwise(Number(^mask), Number(value)).setMeta(unix.NFT_META_MARK)
}

// ReplaceMark sets the packet's whole mark.
func (e Exprs) ReplaceMark(mark uint32) Exprs {
	return e.immediate(unix.NFT_REG_1, value(Number(mark))).setMeta(unix.NFT_META_MARK)
}

// SetConnMark is SetMark for the packet's connection.
func (e Exprs) SetConnMark(mask, value uint32) Exprs {
	return e.Ct(unix.NFT_CT_MARK).bitwise(Number(^mask), Number(value)).
		add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, unix.NFT_CT_MARK).PutUint32(unix.NFTA_CT_SREG, unix.NFT_REG_1))
}

func (e Exprs) fib(result, flags uint32) Exprs {
	return e.add("fib", attrs{}.PutUint32(unix.NFTA_FIB_DREG, unix.NFT_REG_1).PutUint32(unix.NFTA_FIB_RESULT, result).PutUint32(unix.NFTA_FIB_FLAGS, flags))
}

// ToLocal matches if the destination is one of the node's addresses.
func (e Exprs) ToLocal() Exprs {
	return e.fib(unix.NFT_FIB_RESULT_ADDRTYPE, unix.NFTA_FIB_F_DADDR).Equals(Number(unix.RTN_LOCAL)...)
}

// NoWayBack matches if the route to the source is not by the link that the packet came in on.
func (e Exprs) NoWayBack() Exprs {
	return e.fib(unix.NFT_FIB_RESULT_OIF, unix.NFTA_FIB_F_SADDR|unix.NFTA_FIB_F_IIF).Equals(Number(0)...)
}

// ClampMSS lowers a TCP packet's MSS option. The kernel never raises it.
func (e Exprs) ClampMSS(size uint16) Exprs {
	const maxseg, valueOffset = 2, 2
	return e.immediate(unix.NFT_REG_1, value(binary.BigEndian.AppendUint16(nil, size))).
		add("exthdr", attrs{}.PutUint32(unix.NFTA_EXTHDR_SREG, unix.NFT_REG_1).Put(unix.NFTA_EXTHDR_TYPE, []byte{maxseg}).
			PutUint32(unix.NFTA_EXTHDR_OFFSET, valueOffset).PutUint32(unix.NFTA_EXTHDR_LEN, 2).PutUint32(unix.NFTA_EXTHDR_OP, unix.NFT_EXTHDR_OP_TCPOPT))
}

// StorePayload writes what was loaded into a header that has no checksum.
func (e Exprs) StorePayload(base, offset, length uint32) Exprs {
	return e.add("payload", attrs{}.PutUint32(unix.NFTA_PAYLOAD_SREG, unix.NFT_REG_1).PutUint32(unix.NFTA_PAYLOAD_BASE, base).
		PutUint32(unix.NFTA_PAYLOAD_OFFSET, offset).PutUint32(unix.NFTA_PAYLOAD_LEN, length))
}

// Labels is a connection's 128 label bits.
type Labels = [16]byte

// HasLabels matches if the connection's labels have the value in the mask's bits.
func (e Exprs) HasLabels(mask, value Labels) Exprs {
	return e.Ct(unix.NFT_CT_LABELS).Mask(mask[:]).Equals(value[:]...)
}

// AddLabels sets some of the connection's labels. No rule can clear one.
func (e Exprs) AddLabels(labels Labels) Exprs {
	return e.immediate(unix.NFT_REG_1, value(labels[:])).
		add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, unix.NFT_CT_LABELS).PutUint32(unix.NFTA_CT_SREG, unix.NFT_REG_1))
}

// HashEnds loads a number below outOf that goes by the connection's real client and real server.
func (e Exprs) HashEnds(ipv6 bool, seed, outOf uint32) Exprs {
	const source4, source6, original, reply = 19, 21, 0, 1 // NFT_CT_SRC_IP and NFT_CT_SRC_IP6
	key, words := uint32(source4), uint32(1)
	if ipv6 {
		key, words = source6, 4
	}
	for i, direction := range []byte{original, reply} {
		e = e.add("ct", attrs{}.PutUint32(unix.NFTA_CT_KEY, key).PutUint32(unix.NFTA_CT_DREG, unix.NFT_REG32_04+uint32(i)*words).
			Put(unix.NFTA_CT_DIRECTION, []byte{direction}))
	}
	return e.add("hash", attrs{}.PutUint32(unix.NFTA_HASH_SREG, unix.NFT_REG32_04).PutUint32(unix.NFTA_HASH_DREG, unix.NFT_REG_1).
		PutUint32(unix.NFTA_HASH_LEN, 8*words).PutUint32(unix.NFTA_HASH_MODULUS, outOf).PutUint32(unix.NFTA_HASH_SEED, seed))
}

// Refresh puts what was loaded into a set with a timeout, or starts its time again.
func (e Exprs) Refresh(set string) Exprs {
	return e.add("dynset", attrs{}.PutText(unix.NFTA_DYNSET_SET_NAME, set).PutUint32(unix.NFTA_DYNSET_OP, unix.NFT_DYNSET_OP_UPDATE).
		PutUint32(unix.NFTA_DYNSET_SREG_KEY, unix.NFT_REG_1))
}
