// Package tcmark marks packets as they come in on a link, which goes on whatever
// becomes of netfilter's rules. It touches no filter but its own.
//
// No one way suits every node. skbedit is missing from small kernels, BPF takes
// CAP_BPF, and either needs a qdisc that the bandwidth plugin insists on making
// itself. tcx needs none, but came with Linux 6.6 and takes some 10 ms to attach.
package tcmark

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/names"
)

// Filter gives a mark to the IP packets from some sources, and passes them on to the link's other filters.
type Filter struct {
	Link int
	Mark uint32
	// Sources is nil for all.
	Sources []netip.Addr
}

// Owner tells our marks from others'.
type Owner func(mark uint32) bool

const (
	namePrefix = "ip_masq_"
	// The bandwidth plugin's filter has this priority too, and keeps packets from later ones.
	priority = 1
	// bpfHandle stays clear of other programs' first filters.
	bpfHandle = 0x269
)

// name is that of the BPF program, which may have 15 letters.
func (f Filter) name() string {
	const digits = 7
	return namePrefix + names.Hash(fmt.Append(nil, f.Mark, f.Sources), digits)
}

// match is some words of the network header, for one source or one family.
type match struct {
	ipv6  bool
	words []uint32
}

func (m match) offset(word int) int32 {
	const source4, source6 = 12, 8
	if m.ipv6 {
		return source6 + 4*int32(word)
	}
	return source4 + 4*int32(word)
}

func (f Filter) matches() []match {
	if f.Sources == nil {
		return []match{{ipv6: false}, {ipv6: true}}
	}
	all := make([]match, len(f.Sources))
	for i, addr := range f.Sources {
		all[i].ipv6 = addr.Is6()
		for word := range slices.Chunk(addr.AsSlice(), 4) {
			all[i].words = append(all[i].words, binary.BigEndian.Uint32(word))
		}
	}
	return all
}

// found is what a link has of ours.
type found struct {
	filters  []netlink.Filter
	programs []program
	// isShared is set if it has other programs' filters, and so a qdisc.
	isShared bool
}

func (o Owner) look(link int) (got found, err error) {
	all, err := netlink.FilterList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: link}}, netlink.HANDLE_MIN_INGRESS)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return got, fmt.Errorf("listing tc filters: %w", err)
	}
	for _, filter := range all {
		bpf, isBPF := filter.(*netlink.BpfFilter)
		mark, edits := editedMark(filter)
		if isBPF && strings.HasPrefix(bpf.Name, namePrefix) || edits && o(mark) {
			got.filters = append(got.filters, filter)
		} else {
			got.isShared = true
		}
	}
	got.programs = attached(link)
	return got, nil
}

func editedMark(filter netlink.Filter) (mark uint32, edits bool) {
	if u32, isU32 := filter.(*netlink.U32); isU32 && len(u32.Actions) == 1 {
		if edit, isEdit := u32.Actions[0].(*netlink.SkbEditAction); isEdit && edit.Mark != nil {
			return *edit.Mark, true
		}
	}
	return 0, false
}

func (got found) has(f Filter) bool {
	var edits int
	for _, filter := range got.filters {
		if bpf, isBPF := filter.(*netlink.BpfFilter); isBPF {
			return bpf.Name == f.name()
		}
		if mark, _ := editedMark(filter); mark == f.Mark && hasKeysOf(filter.(*netlink.U32), f) {
			edits++
		}
	}
	return edits == len(f.matches()) || slices.ContainsFunc(got.programs, func(p program) bool { return p.name == f.name() })
}

func hasKeysOf(got *netlink.U32, f Filter) bool {
	return got.Sel != nil && slices.ContainsFunc(f.matches(), func(m match) bool { return slices.Equal(got.Sel.Keys, m.keys()) })
}

func (got found) remove(link int) error {
	var errs []error
	for _, filter := range got.filters {
		errs = append(errs, netlink.FilterDel(filter))
	}
	for _, p := range got.programs {
		errs = append(errs, p.detach(link))
	}
	return errors.Join(errs...)
}

// Has reports whether the filter is on its link.
func (o Owner) Has(f Filter) bool {
	got, _ := o.look(f.Link) // what cannot be read counts as missing
	return got.has(f)
}

// Remove takes our filter off a link, if it has one.
func (o Owner) Remove(link int) error {
	got, err := o.look(link)
	return errors.Join(err, got.remove(link))
}

// Put makes the filter the one of ours on its link. It adds a qdisc only if mayAddQdisc says so.
func (o Owner) Put(f Filter, mayAddQdisc func() bool) error {
	got, err := o.look(f.Link)
	if err != nil || got.has(f) {
		return err
	}
	// One that is still there must not keep the new one out, which comes after it and so wins.
	_ = got.remove(f.Link)
	ways := []func() error{f.attachByTCX}
	if got.isShared || len(got.filters) > 0 || mayAddQdisc() {
		// If there is no qdisc after all, the filters say so.
		_ = netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: f.Link, Handle: netlink.HANDLE_CLSACT & 0xffff0000, Parent: netlink.HANDLE_CLSACT}})
		ways = []func() error{f.addBPF, f.addSkbedit, f.attachByTCX}
	}
	var reasons []string
	for _, way := range ways {
		err := way()
		if err == nil {
			return nil
		}
		reasons = append(reasons, err.Error())
	}
	return errors.New(strings.Join(reasons, "; "))
}

func (f Filter) attrs(handle uint32) netlink.FilterAttrs {
	return netlink.FilterAttrs{LinkIndex: f.Link, Parent: netlink.HANDLE_MIN_INGRESS, Handle: handle, Priority: priority, Protocol: unix.ETH_P_ALL}
}

func (f Filter) addBPF() error {
	fd, err := f.load()
	if err == nil {
		err = errors.Join(netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: f.attrs(bpfHandle), Fd: fd, Name: f.name(), DirectAction: true}), unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("by cls_bpf: %w", err)
	}
	return nil
}

func (m match) keys() []netlink.TcU32Key {
	version := netlink.TcU32Key{Mask: 0xf << 28, Val: 4 << 28}
	if m.ipv6 {
		version.Val = 6 << 28
	}
	keys := []netlink.TcU32Key{version}
	for i, word := range m.words {
		keys = append(keys, netlink.TcU32Key{Mask: 0xffffffff, Val: word, Off: m.offset(i)})
	}
	// The library sends all that the slice has room for.
	return slices.Clip(keys)
}

// addSkbedit gives its filters low handles, which come ahead of the bandwidth plugin's.
func (f Filter) addSkbedit() error {
	for i, m := range f.matches() {
		edit := netlink.NewSkbEditAction()
		edit.Mark, edit.Action = &f.Mark, netlink.TC_ACT_UNSPEC
		filter := &netlink.U32{FilterAttrs: f.attrs(uint32(i + 1)), Sel: &netlink.TcU32Sel{Flags: netlink.TC_U32_TERMINAL, Keys: m.keys()}, Actions: []netlink.Action{edit}}
		if err := netlink.FilterAdd(filter); err != nil {
			return fmt.Errorf("by act_skbedit: %w", err)
		}
	}
	return nil
}
