package nft

import (
	"bytes"
	"encoding/binary"
	"math"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/policy"
)

// Summary is what a rule tests and does. The zero value of a match holds for every packet.
type Summary struct {
	// Version is the IP version, or 0 for both.
	Version                     uint8
	Source, NotSource           netip.Prefix
	Destination, NotDestination netip.Prefix
	// These are links' names, which may end in *.
	In, NotIn, Out, NotOut string
	Mark, NotMark          Bits
	Protocol               policy.Protocol
	Port                   uint16
	// Never is set if it is not for a forwarded connection's first packet.
	Never bool
	// Partial is set if it has a match that is not described here.
	Partial bool

	Effect Effect
	// Next is the chain of a jump or a goto.
	Next string
	// To is where a DNAT leads. Its port is 0 if the rule keeps the port.
	To netip.AddrPort
}

// Bits is a value of some bits of a mark.
type Bits struct{ Value, Mask uint32 }

// Effect is what a rule does to a packet that passes its tests, in nft's word.
type Effect string

// The effects. A rule with none lets the packet go on.
const (
	Accepts     Effect = "accept"
	Drops       Effect = "drop"
	Rejects     Effect = "reject"
	Returns     Effect = "return"
	Jumps       Effect = "jump"
	GoesTo      Effect = "goto"
	Masquerades Effect = "masquerade"
	SNATs       Effect = "snat"
	DNATs       Effect = "dnat"
	// NetMaps is iptables' target, which translates the end that its hook does.
	NetMaps  Effect = "netmap"
	Untracks Effect = "notrack"
	// Delegates leaves the verdict to a map or a program.
	Delegates Effect = "vmap"
)

// Summary reads the rule.
func (r Rule) Summary() Summary {
	s := Summary{Version: IPVersion(r.Table.Family)}
	var loaded expression
	var to netip.Addr
	var toPort uint16
	for _, x := range r.Exprs.decode() {
		switch x.name {
		case "counter", "log":
		case "payload", "meta", "ct", "fib", "xfrm", "rt":
			loaded, to, toPort = x, netip.Addr{}, 0
		case "bitwise":
			if x.mask == nil || loaded.mask != nil || x.value.Uint() != 0 {
				loaded = expression{}
			}
			loaded.mask = x.mask
		case "cmp":
			s.Partial = !s.compare(loaded, x) || s.Partial
		case "match":
			s.matchExtension(x)
		case "immediate":
			if addr, isAddr := netip.AddrFromSlice(x.value); isAddr {
				to = addr
			} else {
				toPort = uint16(x.value.Uint())
			}
		case "target":
			s.Effect, s.To = targetEffect(x), dnatTarget(r.Table, x)
		default:
			s.act(x)
			loaded = expression{}
		}
		if x.name == "nat" && s.Effect == DNATs && to.IsValid() {
			s.To = netip.AddrPortFrom(to, toPort)
		}
	}
	return s
}

// IPVersion returns that of a table's family, or 0.
func IPVersion(family uint8) uint8 {
	return map[uint8]uint8{unix.NFPROTO_IPV4: 4, unix.NFPROTO_IPV6: 6}[family]
}

func (s *Summary) act(x expression) {
	effect := map[string]Effect{"masq": Masquerades, "nat": SNATs, "redir": DNATs, "reject": Rejects, "notrack": Untracks, "queue": Delegates}[x.name]
	switch {
	case x.name == "nat" && x.kind == unix.NFT_NAT_DNAT:
		s.Effect = DNATs
	case effect != "":
		s.Effect = effect
	case x.name == "vmap":
		s.Effect, s.Partial = Delegates, true
	case x.name != "verdict":
		s.Partial = true
	case s.Effect != Untracks:
		s.Effect = map[int32]Effect{Accept: Accepts, Drop: Drops, unix.NFT_RETURN: Returns, unix.NFT_JUMP: Jumps, unix.NFT_GOTO: GoesTo}[int32(x.kind)]
		s.Next = x.target
	}
}

// compare reports whether it could describe the comparison of what was loaded.
func (s *Summary) compare(loaded, cmp expression) bool {
	const stateNew = 1 << 3
	negated := cmp.kind == unix.NFT_CMP_NEQ
	exact := !negated && loaded.mask == nil
	is := func(name string, kind uint64) bool { return loaded.name == name && loaded.kind == kind }
	inHeader := func(version uint8, offset uint64) bool {
		return is("payload", unix.NFT_PAYLOAD_NETWORK_HEADER) && s.Version == version && loaded.offset == offset
	}
	bits := Bits{nativeNumber(cmp.value, 0), nativeNumber(loaded.mask, math.MaxUint32)}
	switch {
	case cmp.kind != unix.NFT_CMP_EQ && !negated:
		return false
	case inHeader(4, 12), inHeader(6, 8):
		return SetMatch(&s.Source, &s.NotSource, s.prefixOf(cmp.value, loaded.mask), negated)
	case inHeader(4, 16), inHeader(6, 24):
		return SetMatch(&s.Destination, &s.NotDestination, s.prefixOf(cmp.value, loaded.mask), negated)
	case is("meta", unix.NFT_META_IIFNAME), is("meta", unix.NFT_META_IIF):
		return SetMatch(&s.In, &s.NotIn, linkOf(loaded, cmp.value), negated)
	case is("meta", unix.NFT_META_OIFNAME), is("meta", unix.NFT_META_OIF):
		return SetMatch(&s.Out, &s.NotOut, linkOf(loaded, cmp.value), negated)
	case is("meta", unix.NFT_META_MARK):
		return SetMatch(&s.Mark, &s.NotMark, bits, negated)
	case is("ct", unix.NFT_CT_STATE):
		s.Never = s.Never || (stateNew&bits.Mask == bits.Value) == negated
	case is("fib", unix.NFT_FIB_RESULT_ADDRTYPE) && bits.Value == unix.RTN_LOCAL:
		s.Never = s.Never || !negated
	case exact && is("meta", unix.NFT_META_NFPROTO):
		s.Version = IPVersion(uint8(cmp.value.Uint()))
	case exact && (is("meta", unix.NFT_META_L4PROTO) || inHeader(4, 9)):
		s.Protocol = policy.Protocol(cmp.value.Uint())
	case exact && is("payload", unix.NFT_PAYLOAD_TRANSPORT_HEADER) && loaded.offset == 2:
		s.Port = uint16(cmp.value.Uint())
	default:
		return false
	}
	return true
}

// SetMatch fills one of a Summary's matches or its negation. It reports false
// for no value, and for a second match of one kind.
func SetMatch[T comparable](is, isNot *T, value T, negated bool) bool {
	var none T
	if negated {
		is = isNot
	}
	if value == none || *is != none {
		return false
	}
	*is = value
	return true
}

// prefixOf undoes nft's two forms of a prefix: a short load, or a mask. It is not valid if the mask has holes.
func (s *Summary) prefixOf(value, mask attrs) netip.Prefix {
	whole := make([]byte, net.IPv6len)
	if s.Version == 4 {
		whole = whole[:net.IPv4len]
	}
	length, size := 8*len(value), 8*len(value)
	if mask != nil {
		length, size = net.IPMask(mask).Size()
	}
	if size == 0 || copy(whole, value) < len(value) {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(whole)
	return netip.PrefixFrom(addr, length)
}

// linkOf returns the pattern that a name or an index stands for, or "".
func linkOf(loaded expression, value attrs) string {
	name, _, isWhole := bytes.Cut(value, []byte{0})
	switch {
	case loaded.mask != nil:
		return ""
	case loaded.kind == unix.NFT_META_IIF || loaded.kind == unix.NFT_META_OIF:
		if link, err := net.InterfaceByIndex(int(nativeNumber(value, 0))); err == nil {
			return link.Name
		}
		return ""
	case isWhole:
		return string(name)
	}
	return string(name) + "*"
}

func nativeNumber(data []byte, otherwise uint32) uint32 {
	if len(data) != 4 {
		return otherwise
	}
	return binary.NativeEndian.Uint32(data)
}
