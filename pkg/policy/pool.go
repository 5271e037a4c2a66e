package policy

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"
	"strings"
)

// Pool is some source addresses of one family, in order.
type Pool struct {
	Addresses []netip.Addr `json:"addresses"`
	// Rotates is set by sticky: false. Each new connection then takes the next address.
	Rotates bool `json:"rotates,omitempty"`
}

// The kernel hashes a client and a server, with PoolSeed, to one of PoolBuckets. Far ends rely
// on the address that comes of it, so nothing in this file may change between releases.
const (
	PoolBuckets = 4096
	PoolSeed    = 1
)

// Has reports whether an address is in the pool.
func (p Pool) Has(addr netip.Addr) bool { return slices.Contains(p.Addresses, addr) }

// IsPlural reports whether there is a choice of addresses.
func (p Pool) IsPlural() bool { return len(p.Addresses) > 1 }

// String lists the addresses, with each run of three or more as its first and its last.
func (p Pool) String() string {
	var runs []string
	for rest := p.Addresses; len(rest) > 0; {
		length := 1
		for length < len(rest) && rest[length] == rest[length-1].Next() {
			length++
		}
		if length < 3 {
			runs, rest = append(runs, rest[0].String()), rest[1:]
		} else {
			runs, rest = append(runs, rest[0].String()+"-"+rest[length-1].String()), rest[length:]
		}
	}
	return strings.Join(runs, ", ")
}

// Between returns the address that a client shows a server. It is zero if the pool rotates, or is empty.
func (p Pool) Between(client, server netip.Addr) netip.Addr {
	if p.Rotates {
		return netip.Addr{}
	}
	hash := jhash(append(client.AsSlice(), server.AsSlice()...), PoolSeed)
	return p.OfBucket(uint32(uint64(hash) * PoolBuckets >> 32))
}

// OfBucket returns the address of the pairs that hash to a bucket.
func (p Pool) OfBucket(bucket uint32) netip.Addr { return p.highestFor(uint64(bucket)) }

// OfContainer returns the address that a container with OneOfPool shows all servers.
// It is zero if the pool rotates, or if the container has no address of its family.
func (p Pool) OfContainer(c Container) netip.Addr {
	for _, own := range c.Addresses {
		if !p.Rotates && len(p.Addresses) > 0 && own.Addr().Is4() == p.Addresses[0].Is4() {
			return p.highestFor(digest(own.Addr()))
		}
	}
	return netip.Addr{}
}

// highestFor is rendezvous hashing: an address that comes or goes changes only the keys that it wins.
func (p Pool) highestFor(key uint64) (winner netip.Addr) {
	var highest uint64
	key = scramble(key)
	for _, addr := range p.Addresses {
		if score := scramble(digest(addr) ^ key); score >= highest {
			winner, highest = addr, score
		}
	}
	return winner
}

func digest(addr netip.Addr) uint64 {
	whole := addr.As16()
	return scramble(scramble(binary.BigEndian.Uint64(whole[:8])) + binary.BigEndian.Uint64(whole[8:]))
}

// scramble is SplitMix64's step.
func scramble(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// jhash is Bob Jenkins' lookup3 as Linux has it, for a key of whole 32-bit words.
func jhash(key []byte, seed uint32) uint32 {
	const blockLen = 12
	start := 0xdeadbeef + uint32(len(key)) + seed
	state := [3]uint32{start, start, start}
	absorb := func(block []byte, order binary.ByteOrder) {
		for i := range len(block) / 4 {
			state[i] += order.Uint32(block[4*i:])
		}
	}
	for ; len(key) > blockLen; key = key[blockLen:] {
		absorb(key[:blockLen], binary.NativeEndian)
		for i, turn := range [...]int{4, 6, 8, 16, 19, 4} {
			this, next, last := &state[i%3], &state[(i+1)%3], &state[(i+2)%3]
			*this = (*this - *last) ^ bits.RotateLeft32(*last, turn)
			*last += *next
		}
	}
	absorb(key, binary.LittleEndian)
	for i, turn := range [...]int{14, 11, 25, 16, 4, 14, 24} {
		this, last := &state[(i+2)%3], state[(i+1)%3]
		*this = (*this ^ last) - bits.RotateLeft32(last, turn)
	}
	return state[2]
}
