package guard

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
)

// TablePrefix starts the tables' name. The rest stands for the dataDir, since each
// knows only its own containers.
const TablePrefix = "cni_ip_masq_guard_"

// Tables is the real Kernel.
type Tables struct {
	conn         *nfnetlink.Conn
	inet, bridge nft.TableID
}

// Open touches nothing.
func Open(conn *nfnetlink.Conn, dataDir string) Tables {
	const digits = 6
	name := TablePrefix + names.Hash([]byte(filepath.Clean(dataDir)), digits)
	return Tables{conn, nft.TableID{Family: unix.NFPROTO_INET, Name: name}, nft.TableID{Family: unix.NFPROTO_BRIDGE, Name: name}}
}

func (t Tables) both() []nft.TableID { return []nft.TableID{t.inet, t.bridge} }

// of returns the tables that a stamp has.
func (t Tables) of(s Stamp) []nft.TableID {
	return slices.DeleteFunc(t.both(), func(table nft.TableID) bool { return *s.handle(table) == 0 })
}

func (s *Stamp) handle(table nft.TableID) *uint64 {
	if table.Family == unix.NFPROTO_BRIDGE {
		return &s.Bridge
	}
	return &s.Inet
}

// Present implements Kernel.
func (t Tables) Present() (bool, error) {
	if found, err := t.inet.Exists(t.conn); found || err != nil {
		return found, err
	}
	return t.bridge.Exists(t.conn)
}

// Converge implements Kernel.
func (t Tables) Converge(d Desired) (Stamp, error) {
	// Other programs may flush the rules between our reading and writing.
	const attempts = 3
	var stamp Stamp
	var wanted []nft.TableID
	if d.IsOn() {
		wanted = t.both()
	}
	c := d.contents()
	err := t.write(wanted, c)
	if err != nil && d.IsOn() {
		wanted, stamp.Lack = t.probe()
	}
	for attempt := 1; err != nil && attempt < attempts; attempt++ {
		err = t.write(wanted, c)
	}
	if err != nil {
		return Stamp{}, fmt.Errorf("changing the nftables tables %s: %w", t.inet.Name, err)
	}
	for _, table := range wanted {
		description, err := table.Describe(t.conn)
		if err != nil {
			return Stamp{}, err
		}
		// One that has been flushed already must not look as if it had never been wanted.
		*stamp.handle(table) = max(description.Handle, 1)
	}
	return stamp, nil
}

// probe returns the tables that the kernel can have, and what it lacks for the rest.
func (t Tables) probe() (possible []nft.TableID, lack string) {
	refuses := func(family uint8) bool {
		b := nft.Batch{Table: nft.TableID{Family: family, Name: TablePrefix + "probe"}}
		create(&b)
		b.DeleteTable()
		err := b.Commit(t.conn)
		return errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err)
	}
	switch {
	case refuses(unix.NFPROTO_INET):
		return nil, "nftables' inet family, of Linux 5.1 or later"
	case refuses(unix.NFPROTO_BRIDGE):
		return []nft.TableID{t.inet}, "nftables' bridge family, or the module nft_meta_bridge"
	}
	return t.both(), ""
}

// write gives the wanted tables these contents, and deletes the others.
func (t Tables) write(wanted []nft.TableID, c contents) error {
	var b nft.Batch
	for _, table := range t.both() {
		b.Table = table
		exists, err := table.Exists(t.conn)
		switch {
		case err != nil:
		case slices.Contains(wanted, table):
			err = t.update(&b, exists, c)
		case exists:
			b.DeleteTable()
		}
		if err != nil {
			return err
		}
	}
	if b.Empty() {
		return nil
	}
	return b.Commit(t.conn)
}

// update adds to the batch what gives its table these contents.
func (t Tables) update(b *nft.Batch, exists bool, c contents) error {
	damage, err := t.damage(b.Table)
	if err != nil {
		return err
	}
	if damage != "" && exists {
		b.DeleteTable()
	}
	if damage != "" {
		create(b)
	}
	for _, s := range sets(b.Table.Family) {
		var held []nft.Element
		if damage == "" {
			held, err = b.Table.Elements(t.conn, s.Name)
		}
		if err != nil {
			return err
		}
		for _, e := range without(held, c[s.Name]) {
			b.DeleteElement(s.Name, e.Key)
		}
		b.AddElements(s.Name, without(c[s.Name], held))
	}
	return nil
}
