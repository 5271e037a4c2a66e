// Package nft reads and changes nftables over netlink. It knows no table of ours.
package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// TableID names an nftables table.
type TableID struct {
	Family uint8
	Name   string
}

// String returns the table as nft's commands name it.
func (t TableID) String() string {
	switch t.Family {
	case unix.NFPROTO_IPV4:
		return "ip " + t.Name
	case unix.NFPROTO_BRIDGE:
		return "bridge " + t.Name
	case unix.NFPROTO_IPV6:
		return "ip6 " + t.Name
	case unix.NFPROTO_INET:
		return "inet " + t.Name
	case unix.NFPROTO_NETDEV:
		return "netdev " + t.Name
	}
	return fmt.Sprintf("%d %s", t.Family, t.Name)
}

// message starts a request about the table, which every kind of object names
// in its first attribute.
func (t TableID) message(operation, flags uint16, rest attrs) nfnetlink.Message {
	return nfnetlink.Message{
		Type: unix.NFNL_SUBSYS_NFTABLES<<8 | operation, Flags: flags, Family: t.Family,
		Attrs: append(attrs{}.PutText(unix.NFTA_TABLE_NAME, t.Name), rest...),
	}
}

// get asks for one object, and passes it to visit, which may be nil. A kernel
// without nf_tables has none.
func (t TableID) get(conn *nfnetlink.Conn, operation uint16, which attrs, visit func(nfnetlink.Message)) (bool, error) {
	err := conn.Do(t.message(operation, 0, which), visit)
	if errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("reading nftables: %w", err)
	}
	return true, nil
}

// dump lists a kind of object. Not every kernel filters by table.
func (t TableID) dump(conn *nfnetlink.Conn, operation uint16, filter attrs) ([]attrs, error) {
	replies, err := conn.Dump(t.message(operation, 0, filter))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("reading nftables table %s: %w", t.Name, err)
	}
	var objects []attrs
	for _, reply := range replies {
		if reply.Attrs.Get(unix.NFTA_TABLE_NAME).Text() == t.Name {
			objects = append(objects, reply.Attrs)
		}
	}
	return objects, nil
}

// State says whether a table is there, and whether packets meet it.
type State uint8

// The states. A dormant table keeps its rules, but none of its chains is hooked.
const (
	Absent State = iota
	Dormant
	Awake
)

// Description is what the kernel says of a table itself.
type Description struct {
	State State
	// Handle differs for a table that has been made again.
	Handle uint64
}

// Describe asks the kernel about the table.
func (t TableID) Describe(conn *nfnetlink.Conn) (d Description, err error) {
	const attrHandle = 4
	_, err = t.get(conn, unix.NFT_MSG_GETTABLE, nil, func(m nfnetlink.Message) {
		d = Description{Awake, m.Attrs.Get(attrHandle).Uint()}
		if m.Attrs.Get(unix.NFTA_TABLE_FLAGS).Uint()&unix.NFT_TABLE_F_DORMANT != 0 {
			d.State = Dormant
		}
	})
	return d, err
}

// State is the part of Describe that most callers want.
func (t TableID) State(conn *nfnetlink.Conn) (State, error) {
	d, err := t.Describe(conn)
	return d.State, err
}

// Exists reports whether the kernel has the table.
func (t TableID) Exists(conn *nfnetlink.Conn) (bool, error) {
	return t.get(conn, unix.NFT_MSG_GETTABLE, nil, nil)
}

// Wake hooks a dormant table's chains again. It is a transaction of its own: the
// kernel refuses one that also adds or deletes a base chain.
func (t TableID) Wake(conn *nfnetlink.Conn) error {
	b := Batch{Table: t}
	b.AddTable()
	if err := b.Commit(conn); err != nil {
		return fmt.Errorf("waking nftables table %s: %w", t, err)
	}
	return nil
}
