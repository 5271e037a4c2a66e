package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"ip-masq/integration/lab"
)

// The policy chooses this port of the server, in both families.
const chosenPort = 22

var chosenServers = []string{"198.51.100.7:22", "[2001:db8:5::7]:22"}

// fleet is nodes that take turns as the gateway, while each one's container keeps sending.
type fleet struct {
	*lab.Fleet
	random  *rand.Rand
	members []*member
	// leaks count the chosen packets that reach the router from any but a fixed address.
	leaks   []lab.Counter
	history []string

	roleChanges, flushes, flaps, answers atomic.Int64
}

// member is a node of the fleet. Some run the watcher, and the others get a sync by hand.
type member struct {
	*lab.Node
	fixedV4, fixedV6 string
	container        *lab.Container
	watched          bool
}

func (f *fleet) String() string {
	return fmt.Sprintf("  %d changes of role, %d flushes, %d addresses away for a moment; %d answers to chosen connections\n",
		f.roleChanges.Load(), f.flushes.Load(), f.flaps.Load(), f.answers.Load())
}

func soakFleet(ctx context.Context, o options) (f *fleet, err error) {
	f = &fleet{random: rand.New(rand.NewPCG(o.seed, 0))}
	if f.Fleet, err = lab.NewFleet(chosenPort); err != nil {
		return f, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	if err := f.start(); err != nil {
		return f, err
	}
	sending, stop := context.WithCancel(ctx)
	var senders errgroup.Group
	for _, m := range f.members {
		for _, flow := range chosenFlows() {
			senders.Go(func() error { return f.keepSending(sending, m, flow) })
		}
	}
	for step := int64(0); step < o.upsets && err == nil; step++ {
		if err = errors.Join(f.upset(), f.expectNoLeak()); err == nil {
			err = errors.Join(f.awaitService(), f.expectNoLeak(), ctx.Err())
		}
	}
	stop()
	if err = errors.Join(err, senders.Wait()); err != nil {
		return f, fmt.Errorf("%w\nthe last steps:\n  %s", err, strings.Join(f.history[max(0, len(f.history)-12):], "\n  "))
	}
	return f, nil
}

func (f *fleet) start() error {
	for i := 1; i <= 3; i++ {
		m := &member{fixedV4: fmt.Sprint("203.0.113.", i), fixedV6: fmt.Sprint("2001:db8:e::", i), watched: i != 2}
		var err error
		if m.Node, err = f.AddNode(fmt.Sprintf("10.2.%d.2", i), m.fixedV4, m.fixedV6); err != nil {
			return err
		}
		f.members = append(f.members, m)
	}
	for _, source := range []string{"ip saddr != 203.0.113.0/29", "ip6 saddr != 2001:db8:e::/64"} {
		counter, err := f.Router.Count(fmt.Sprint(source, " th dport ", chosenPort))
		if err != nil {
			return err
		}
		f.leaks = append(f.leaks, counter)
	}
	if err := f.appoint(f.members[:1]); err != nil {
		return err
	}
	jobs := lab.NewNetwork("jobs", lab.Bridge("nomad", "172.26.64.0/20", "fd00:a::/64"), lab.Config{"type": "ip-masq"})
	for _, m := range f.members {
		var err error
		if m.container, err = m.RunContainer("job", jobs); err == nil && m.watched {
			_, err = m.Start(lab.Command{Args: []string{m.Binary, "sync", "--watch"}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (f *fleet) upset() error {
	m := f.members[f.random.IntN(len(f.members))]
	switch f.random.IntN(3) {
	case 0:
		f.roleChanges.Add(1)
		return f.appoint(f.shuffled()[:1+f.random.IntN(len(f.members))])
	case 1:
		f.flushes.Add(1)
		f.note("flush on %s", m.Name)
		if err := m.Flush(lab.Nftables); err != nil {
			return err
		}
		f.pause()
		return m.syncByHand()
	}
	f.flaps.Add(1)
	return f.flap(m)
}

// appoint gives the nodes a new list of gateways, one after another in any order.
func (f *fleet) appoint(gateways []*member) error {
	var nodes []string
	for _, g := range gateways {
		nodes = append(nodes, fmt.Sprintf("{address: %s, to: [%s, %q]}", g.Name, g.fixedV4, g.fixedV6))
	}
	text := fmt.Sprintf("gateways: [{name: fixed, from: [10.2.0.0/16], nodes: [%s]}]\n"+
		"snat: [{gateway: fixed, protocol: tcp, ports: [%[2]d]}, {gateway: fixed, protocol: udp, ports: [%[2]d]}]\n", strings.Join(nodes, ", "), chosenPort)
	for _, m := range f.shuffled() {
		f.note("%s learns of the gateways %s", m.Name, nodes)
		if err := errors.Join(m.WriteFile(lab.PolicyDir+"/fleet.yaml", text), m.Tool("sync").Err()); err != nil {
			return err
		}
		f.pause()
	}
	return nil
}

// flap takes one of a node's addresses away for a moment, as a DHCP client may.
func (f *fleet) flap(m *member) error {
	address := []string{m.Name + "/24 dev " + lab.Uplink, m.fixedV4 + "/32 dev lo", m.fixedV6 + "/128 dev lo"}[f.random.IntN(3)]
	f.note("%s loses %s for a moment", m.Name, address)
	if err := m.IP("addr del " + address); err != nil {
		return err
	}
	f.pause()
	if f.random.IntN(2) == 0 {
		f.note("and has a sync meanwhile")
		m.Tool("sync") // it may rightly complain
		f.pause()
	}
	router := netip.MustParseAddr(m.Name).Prev()
	if err := m.IP("addr add "+address, fmt.Sprint("route replace default via ", router)); err != nil {
		return err
	}
	return m.syncByHand()
}

func (m *member) syncByHand() error {
	if m.watched {
		return nil
	}
	return m.Tool("sync").Err()
}

func (f *fleet) shuffled() []*member {
	members := slices.Clone(f.members)
	f.random.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	return members
}

// pause lets packets meet the state that a step has left.
func (f *fleet) pause() { time.Sleep(time.Duration(20+f.random.IntN(200)) * time.Millisecond) }

func (f *fleet) note(format string, args ...any) {
	f.history = append(f.history, fmt.Sprintf(format, args...))
}
