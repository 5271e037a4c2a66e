package nft

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Set is a named set or map, less its elements.
type Set struct {
	Name string
	// Flags holds those of NFT_SET_* that change what an element means.
	Flags  uint32
	KeyLen uint32
	// KeyType is nft's number for the type of the keys, which only nft reads.
	KeyType uint32
	// AddressLen is set for a map from numbers to addresses.
	AddressLen uint32
	// Timeout goes with NFT_SET_TIMEOUT, and is not read back.
	Timeout time.Duration
	// Counts gives each element a counter, from Linux 5.7 on. It is not read back.
	Counts bool
}

// Sets lists the table's sets and maps. It leaves out anonymous ones, which come
// and go with their rules.
func (t TableID) Sets(conn *nfnetlink.Conn) ([]Set, error) {
	const meaningful = unix.NFT_SET_MAP | unix.NFT_SET_INTERVAL | unix.NFT_SET_CONSTANT | unix.NFT_SET_TIMEOUT
	objects, err := t.dump(conn, unix.NFT_MSG_GETSET, nil)
	var sets []Set
	for _, o := range objects {
		flags := uint32(o.Get(unix.NFTA_SET_FLAGS).Uint())
		if flags&unix.NFT_SET_ANONYMOUS == 0 {
			sets = append(sets, Set{
				Name: o.Get(unix.NFTA_SET_NAME).Text(), Flags: flags & meaningful,
				KeyLen: uint32(o.Get(unix.NFTA_SET_KEY_LEN).Uint()), KeyType: uint32(o.Get(unix.NFTA_SET_KEY_TYPE).Uint()),
				AddressLen: valueLen(o),
			})
		}
	}
	return sets, err
}

// valueLen is 0 for a set and for a verdict map.
func valueLen(set attrs) uint32 {
	if set.Get(unix.NFTA_SET_DATA_TYPE).Uint() == unix.NFT_DATA_VERDICT {
		return 0
	}
	return uint32(set.Get(unix.NFTA_SET_DATA_LEN).Uint())
}

// Element looks up one key. It is the zero value if the set has none such.
func (t TableID) Element(conn *nfnetlink.Conn, set, key string) (e Element, err error) {
	_, err = t.get(conn, unix.NFT_MSG_GETSETELEM, elementList(set, []Element{{Key: key}}), func(m nfnetlink.Message) {
		e = decodeElement(m.Attrs.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Get(unix.NFTA_LIST_ELEM))
	})
	return e, err
}

// Packets returns how often an element of a set that Counts has matched. It is 0 if that cannot be read.
func (t TableID) Packets(conn *nfnetlink.Conn, set, key string) (packets uint64) {
	_, _ = t.get(conn, unix.NFT_MSG_GETSETELEM, elementList(set, []Element{{Key: key}}), func(m nfnetlink.Message) {
		element := m.Attrs.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Get(unix.NFTA_LIST_ELEM)
		packets = element.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).Uint()
	})
	return packets
}

// HasElement reports whether the set has the key.
func (t TableID) HasElement(conn *nfnetlink.Conn, set, key string) (bool, error) {
	return t.get(conn, unix.NFT_MSG_GETSETELEM, elementList(set, []Element{{Key: key}}), nil)
}

// HasSet reports whether the table has the set.
func (t TableID) HasSet(conn *nfnetlink.Conn, name string) (bool, error) {
	return t.get(conn, unix.NFT_MSG_GETSET, namedSet(name), nil)
}

func decodeElement(a attrs) Element {
	return Element{
		Key:          string(a.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)),
		Chain:        a.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VERDICT).Get(unix.NFTA_VERDICT_CHAIN).Text(),
		Value:        string(a.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VALUE)),
		Comment:      commentIn(a.Get(unix.NFTA_SET_ELEM_USERDATA)),
		EndsInterval: a.Get(unix.NFTA_SET_ELEM_FLAGS).Uint()&unix.NFT_SET_ELEM_INTERVAL_END != 0,
	}
}

// Elements lists a set. A hash table that is resized during the dump repeats
// some elements and skips others, so a repeat means reading again.
func (t TableID) Elements(conn *nfnetlink.Conn, set string) ([]Element, error) {
	const attempts = 10
	for range attempts {
		pages, err := t.dump(conn, unix.NFT_MSG_GETSETELEM, namedSet(set))
		if err != nil {
			return nil, err
		}
		var elements []Element
		seen := map[Element]bool{}
		for _, page := range pages {
			for _, item := range page.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				e := decodeElement(item)
				elements, seen[e] = append(elements, e), true
			}
		}
		if len(seen) == len(elements) {
			return elements, nil
		}
	}
	return nil, fmt.Errorf("nftables set %s kept changing while it was being read; try again", set)
}
