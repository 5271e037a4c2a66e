package nft

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Reading is all that another program's rule tests and does. Unlike a Gist, it
// leaves nothing out.
type Reading struct {
	Tests  []Test
	Effect Effect
	// Next is the chain of a jump or a goto.
	Next string
}

// Subject is what a Test looks at.
type Subject uint8

// The subjects. Whatever is not among them is Unknown.
const (
	Unknown Subject = iota
	NetworkHeader
	Family
	InName
	OutName
	InIndex
	OutIndex
	Mark
	CtState
	AddressType
	IPsec
)

// Test compares a subject, less the bits that Mask clears, with Value.
type Test struct {
	Subject Subject
	// Offset is for NetworkHeader.
	Offset      uint64
	Mask, Value []byte
	Negated     bool
}

// Prefix reads the test as one of an address of that many bytes. The result is
// not valid if the mask has holes.
func (t Test) Prefix(size int) netip.Prefix {
	if len(t.Value) > size || slices.ContainsFunc(t.Mask, func(b byte) bool { return ^b&(^b+1) != 0 }) {
		return netip.Prefix{}
	}
	if !slices.IsSortedFunc(t.Mask, func(a, b byte) int { return int(b) - int(a) }) {
		return netip.Prefix{}
	}
	return prefixFrom(t.Value, t.Mask, size)
}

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

// Read reads the rule.
func (r Rule) Read() Reading {
	var reading Reading
	var loaded Test
	for _, x := range r.Exprs.list() {
		switch x.name {
		case "counter", "log":
		case "payload", "meta", "ct", "fib", "xfrm", "rt":
			loaded = loadOf(x)
		case "bitwise":
			loaded = masked(loaded, x)
		case "cmp":
			reading.Tests = append(reading.Tests, compared(loaded, x))
		case "match":
			if x.data.Get(unix.NFTA_MATCH_NAME).Text() != "comment" {
				reading.Tests = append(reading.Tests, Test{})
			}
		default:
			reading.act(x)
			loaded = Test{}
		}
	}
	return reading
}

func loadOf(x expression) Test {
	switch {
	case x.name == "payload" && x.data.Get(unix.NFTA_PAYLOAD_BASE).Uint() == unix.NFT_PAYLOAD_NETWORK_HEADER:
		return Test{Subject: NetworkHeader, Offset: x.data.Get(unix.NFTA_PAYLOAD_OFFSET).Uint()}
	case x.name == "meta":
		return Test{Subject: metaSubject(x.data.Get(unix.NFTA_META_KEY).Uint())}
	case x.name == "ct" && x.data.Get(unix.NFTA_CT_KEY).Uint() == unix.NFT_CT_STATE:
		return Test{Subject: CtState}
	case x.name == "fib" && x.data.Get(unix.NFTA_FIB_RESULT).Uint() == unix.NFT_FIB_RESULT_ADDRTYPE:
		return Test{Subject: AddressType}
	case x.name == "xfrm", x.name == "rt" && x.data.Get(unix.NFTA_RT_KEY).Uint() == rtIPsec:
		return Test{Subject: IPsec}
	}
	return Test{}
}

const rtIPsec = 4

func metaSubject(key uint64) Subject {
	switch key {
	case unix.NFT_META_NFPROTO:
		return Family
	case unix.NFT_META_IIFNAME:
		return InName
	case unix.NFT_META_OIFNAME:
		return OutName
	case unix.NFT_META_IIF:
		return InIndex
	case unix.NFT_META_OIF:
		return OutIndex
	case unix.NFT_META_MARK:
		return Mark
	}
	return Unknown
}

func masked(loaded Test, bitwise expression) Test {
	mask := bitwise.data.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE)
	flipped := bitwise.data.Get(unix.NFTA_BITWISE_XOR).Get(unix.NFTA_DATA_VALUE)
	if mask == nil || loaded.Mask != nil || flipped.Uint() != 0 {
		return Test{}
	}
	loaded.Mask = mask
	return loaded
}

func compared(loaded Test, cmp expression) Test {
	op := cmp.data.Get(unix.NFTA_CMP_OP).Uint()
	if op != unix.NFT_CMP_EQ && op != unix.NFT_CMP_NEQ {
		return Test{}
	}
	loaded.Value, loaded.Negated = cmp.data.Get(unix.NFTA_CMP_DATA).Get(unix.NFTA_DATA_VALUE), op == unix.NFT_CMP_NEQ
	return loaded
}

func (r *Reading) act(x expression) {
	switch x.name {
	case "immediate":
		r.takeVerdict(x.data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT))
	case "masq":
		r.Effect = Masquerades
	case "nat":
		r.Effect = SNATs
		if x.data.Get(unix.NFTA_NAT_TYPE).Uint() == unix.NFT_NAT_DNAT {
			r.Effect = DNATs
		}
	case "redir":
		r.Effect = DNATs
	case "reject":
		r.Effect = Rejects
	case "notrack":
		r.Effect = Untracks
	case "queue":
		r.Effect = Delegates
	case "target":
		r.Effect = targetEffect(x)
	default:
		if register := x.data.Get(unix.NFTA_LOOKUP_DREG); x.name == "lookup" && register != nil && register.Uint() == unix.NFT_REG_VERDICT {
			r.Effect = Delegates
		}
		r.Tests = append(r.Tests, Test{})
	}
}

func (r *Reading) takeVerdict(verdict attrs) {
	if verdict == nil || r.Effect == Untracks {
		return
	}
	r.Next = verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
	switch int32(verdict.Get(unix.NFTA_VERDICT_CODE).Uint()) {
	case Accept:
		r.Effect = Accepts
	case Drop:
		r.Effect = Drops
	case unix.NFT_RETURN:
		r.Effect = Returns
	case unix.NFT_JUMP:
		r.Effect = Jumps
	case unix.NFT_GOTO:
		r.Effect = GoesTo
	}
}

func targetEffect(target expression) Effect {
	name := target.data.Get(unix.NFTA_TARGET_NAME).Text()
	// CT's options start with 16 bits of flags, the lowest of which is --notrack.
	if info := target.data.Get(unix.NFTA_TARGET_INFO); name == "CT" && bytes.HasPrefix(info, binary.NativeEndian.AppendUint16(nil, 1)) {
		return Untracks
	}
	return EffectOfTarget(name)
}

// EffectOfTarget returns what one of iptables' targets does.
func EffectOfTarget(name string) Effect {
	switch name {
	case "ACCEPT":
		return Accepts
	case "DROP":
		return Drops
	case "REJECT":
		return Rejects
	case "RETURN":
		return Returns
	case "MASQUERADE":
		return Masquerades
	case "SNAT":
		return SNATs
	case "DNAT", "REDIRECT":
		return DNATs
	case "NETMAP":
		return NetMaps
	case "NOTRACK":
		return Untracks
	case "NFQUEUE", "QUEUE":
		return Delegates
	}
	return ""
}

// BaseChains lists the chains that have a hook, in every table.
func BaseChains(conn *nfnetlink.Conn) ([]Chain, error) {
	replies, err := conn.Dump(nfnetlink.Message{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETCHAIN})
	if nfnetlink.Unsupported(err) {
		return nil, nil
	}
	var chains []Chain
	for _, m := range replies {
		if chain := decodeChain(m.Family, m.Attrs); chain.Type != "" {
			chains = append(chains, chain)
		}
	}
	return chains, err
}
