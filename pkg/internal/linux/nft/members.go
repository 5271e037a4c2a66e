package nft

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

// AddNameSet is AddSet for keys that are interfaces' names. nft would list those
// backwards if it took them for big-endian.
func (b *Batch) AddNameSet(s Set) {
	const keyByteOrder, hostEndian = 0, 1
	set := namedSet(s.Name).PutUint32(unix.NFTA_SET_FLAGS, s.Flags).PutUint32(unix.NFTA_SET_KEY_TYPE, s.KeyType).
		PutUint32(unix.NFTA_SET_KEY_LEN, s.KeyLen).PutUint32(unix.NFTA_SET_ID, uint32(len(b.messages))+1).
		Put(unix.NFTA_SET_USERDATA, binary.NativeEndian.AppendUint32([]byte{keyByteOrder, 4}, hostEndian))
	b.add(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, set)
}

// EnsureElements is AddElements for those that the set may have already.
func (b *Batch) EnsureElements(set string, elements []Element) {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		b.add(unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, elementList(set, chunk))
	}
}
