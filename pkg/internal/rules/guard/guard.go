// Package guard is the kernel's side of guardAddresses: two nftables tables that
// drop what a container's veth sends from an address that is not its own to use.
// They are the same whichever back end holds the NAT rules.
package guard

import (
	"errors"
	"net/netip"
	"slices"
)

// Attachment is one interface of a container, as the guard sees it.
type Attachment struct {
	// Container is the same for all interfaces that may send each other's addresses.
	Container string
	// Veth names the node's end, and is "" if there is none. It is a name and no
	// index, since nft would not load a saved index whose link is missing.
	Veth      string
	Addresses []netip.Addr
	// Guarded keeps Addresses from other containers' veths, and SNAT from all.
	// Without it the attachment is only kept from borrowing.
	Guarded bool
	SNAT    []netip.Addr
}

// Desired is all the attachments whose veths are checked.
type Desired []Attachment

// IsOn reports whether there is anything to guard. If not, there are no tables.
func (d Desired) IsOn() bool {
	return slices.ContainsFunc(d, func(a Attachment) bool { return a.Guarded })
}

// Stamp is what Converge left in the kernel. It is zero while the guard is off.
type Stamp struct {
	// Inet and Bridge are the tables' handles, which differ for a table that was
	// loaded again. They are 0 for a family in which the kernel cannot guard.
	Inet   uint64 `json:"inet,omitempty"`
	Bridge uint64 `json:"bridge,omitempty"`
	// Lack says what the kernel lacks for that family.
	Lack string `json:"lack,omitempty"`
}

// ErrConvergeFirst is the answer of Add and Remove when they have changed nothing.
var ErrConvergeFirst = errors.New("the guard's tables must be read first")

// Kernel is the guard of one dataDir.
type Kernel interface {
	// Converge makes the kernel agree, in one transaction. What the kernel cannot
	// do is no error: the stamp tells of it.
	Converge(Desired) (Stamp, error)
	// Missing names what the kernel lacks of some of the attachments.
	Missing(Desired, Stamp) ([]string, error)
	// Add is the fast path for a container's first attachment. It lists nothing
	// that grows with the node, and deletes nothing.
	Add(Attachment, Stamp) error
	// Remove is the fast path for a container's only attachment, if it is not the
	// last user of anything.
	Remove(Attachment, Stamp) error
	// Holds is a quick check that the stamp's tables were not flushed or replaced.
	Holds(Stamp) bool
	// Present reports whether there is a table.
	Present() (bool, error)
}
