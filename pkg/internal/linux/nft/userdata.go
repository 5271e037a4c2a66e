package nft

import (
	"encoding/binary"
	"net"
	"slices"
)

// A set's user data is for nft alone, which needs it to list the set in a form that loads again.
// The numbers are from libnftnl's udata.h, and from nft's expression.h and proto.h.
const (
	keyByteOrder, dataByteOrder, keyTypeof, dataTypeof = 0, 1, 3, 4
	hostEndian, bigEndian                              = 1, 2
	payloadExpression, numgenExpression                = 7, 23
)

func userItem(kind byte, parts ...[]byte) []byte {
	data := slices.Concat(parts...)
	return append([]byte{kind, byte(len(data))}, data...)
}

func userNumber(kind byte, n uint32) []byte {
	return userItem(kind, binary.NativeEndian.AppendUint32(nil, n))
}

// userTypeof names a type by an expression that has it.
func userTypeof(kind byte, expression uint32, fields ...uint32) []byte {
	var data []byte
	for i, field := range fields {
		data = append(data, userNumber(byte(i), field)...)
	}
	return userItem(kind, userNumber(0, expression), userItem(1, data))
}

// addressTypes returns nft's number for an address's type, and the two that stand for "ip saddr" or "ip6 saddr".
func addressTypes(length uint32) (dataType, protocol, field uint32) {
	if length == net.IPv4len {
		return 7, 12, 11
	}
	return 8, 13, 8
}

func (s Set) userdata() []byte {
	if s.AddressLen == 0 {
		// As addresses are.
		return userNumber(keyByteOrder, bigEndian)
	}
	// A plain number's type has no name, so this says "typeof numgen inc mod 2 : ip saddr".
	_, protocol, field := addressTypes(s.AddressLen)
	return slices.Concat(userNumber(keyByteOrder, hostEndian), userNumber(dataByteOrder, bigEndian),
		userTypeof(keyTypeof, numgenExpression, 0, 2, 0), userTypeof(dataTypeof, payloadExpression, protocol, field))
}
