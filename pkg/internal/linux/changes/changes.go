// Package changes hears from the kernel that something has changed. It tells only
// the kind of thing, and the listener looks for itself, so a lost event does no harm.
package changes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/fsnotify/fsnotify"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// Kinds is a set of kinds of change.
type Kinds uint32

// The kinds. Routes has all else that decides a packet's way: nexthops, tc, a link's sysctls, a neighbour's loss.
const (
	Files Kinds = 1 << iota
	NFTables
	Links
	Addresses
	RoutingRules
	Routes
	All = Routes<<1 - 1
)

// Listener collects changes until they are taken.
type Listener struct {
	// Wake has a value once there is something to take.
	Wake    chan struct{}
	pending atomic.Uint32
	files   *fsnotify.Watcher
}

// Listen listens for some kinds until ctx ends. After an error the Listener still hears what it can.
func Listen(ctx context.Context, kinds Kinds) (*Listener, error) {
	l := &Listener{Wake: make(chan struct{}, 1)}
	var errs []error
	for kind, groups := range map[Kinds][]uint{
		Links:        {unix.RTNLGRP_LINK},
		Addresses:    {unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR},
		RoutingRules: {unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE},
		Routes:       {unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_NEXTHOP, unix.RTNLGRP_TC, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_NEIGH},
	} {
		if kinds&kind != 0 {
			errs = append(errs, l.subscribe(ctx, kind, unix.NETLINK_ROUTE, groups...))
		}
	}
	if kinds&NFTables != 0 {
		// A kernel without nf_tables has no such changes.
		_ = l.subscribe(ctx, NFTables, unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	}
	if kinds&Files != 0 {
		errs = append(errs, l.hearFiles(ctx))
	}
	return l, errors.Join(errs...)
}

// Note adds a change that the caller knows of.
func (l *Listener) Note(kinds Kinds) {
	l.pending.Or(uint32(kinds))
	select {
	case l.Wake <- struct{}{}:
	default:
	}
}

// Take returns what has changed since the last call.
func (l *Listener) Take() Kinds { return Kinds(l.pending.Swap(0)) }

func (l *Listener) subscribe(ctx context.Context, kind Kinds, protocol int, groups ...uint) error {
	socket, err := nl.Subscribe(protocol, groups...)
	if err != nil {
		return fmt.Errorf("listening to netlink: %w", err)
	}
	if kind == NFTables {
		// Each address that is learnt for a host would wake the listener. If this fails, that is all.
		_ = nfnetlink.SkipQuiet(socket.GetFd())
	}
	context.AfterFunc(ctx, socket.Close)
	go func() {
		for ctx.Err() == nil {
			// The error of an overflow is a change too.
			messages, _, err := socket.Receive()
			if err != nil || slices.ContainsFunc(messages, matters) {
				l.Note(kind)
			}
		}
	}()
	return nil
}

// matters leaves out what happens all the time: neighbours' states, each new veth's link-local
// address, the end of each nftables commit, and the short-lived tables of our own traces.
func matters(m syscall.NetlinkMessage) bool {
	switch m.Header.Type {
	case unix.RTM_NEWNEIGH, unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWGEN:
		return false
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		return nl.DeserializeIfAddrmsg(m.Data).Scope != unix.RT_SCOPE_LINK
	}
	return !bytes.Contains(m.Data, []byte("cni_ip_masq_trace_"))
}

func (l *Listener) hearFiles(ctx context.Context) (err error) {
	l.files, err = fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("inotify: %w; raise fs.inotify.max_user_instances", err)
	}
	context.AfterFunc(ctx, func() { _ = l.files.Close() })
	go func() {
		for ctx.Err() == nil {
			select {
			case <-l.files.Events:
			case <-l.files.Errors: //nolint:errcheck // an overflow is a change too
			}
			l.Note(Files)
		}
	}()
	return nil
}

// Watch adds paths, which need not exist, with the folders above them and above what
// they link to. Call it again after each change, before looking at them.
func (l *Listener) Watch(paths ...string) error {
	watched := map[string]bool{}
	var errs error
	var watch func(path string)
	watch = func(path string) {
		if watched[path] || l.files == nil {
			return
		}
		watched[path] = true
		watch(filepath.Dir(path))
		if err := l.files.Add(path); errors.Is(err, unix.ENOSPC) {
			errs = fmt.Errorf("inotify: %w; raise fs.inotify.max_user_watches", err)
		}
		if target, err := filepath.EvalSymlinks(path); err == nil {
			watch(target)
		}
	}
	for _, path := range paths {
		watch(path)
	}
	return errs
}
