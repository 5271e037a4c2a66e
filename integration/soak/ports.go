package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"ip-masq/integration/lab"
)

// hostPort is a port of the node, which one container after another asks for.
type hostPort uint16

const noPort, firstPort hostPort = 0, 8000

// protocol is UDP for only one port in four: portmap reads all of conntrack for each.
func (p hostPort) protocol() string {
	if p%4 == 1 {
		return lab.UDP
	}
	return lab.TCP
}

// portmap returns the real plugin, on nftables where we are. Its rules for
// hairpins triple its cost, so only some ports have them.
func (w *world) portmap(p hostPort) lab.Config {
	portmap := lab.Portmap()
	portmap["backend"], portmap["snat"] = w.backend.Setting, p%5 == 0
	return portmap
}

// wrapPortmap puts the wrapper before portmap, whose rules then outlive a flush.
func (w *world) wrapPortmap() error {
	dir := filepath.Join(w.node.Dir, "wrapper")
	w.node.CNIPath = append([]string{dir}, w.node.CNIPath...)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return os.Symlink(w.node.Binary, filepath.Join(dir, "portmap"))
}

// callPortmap tries again as a runtime does. portmap is many steps with no lock,
// and fails when a sweep removes its ID's dead chain between two of them.
func (w *world) callPortmap(verb string, s *slot) error {
	network := lab.NewNetwork("pods", w.portmap(s.port))
	call := s.container.Call(verb, network)
	call.Input["runtimeConfig"] = lab.Config{"portMappings": s.container.Capabilities["portMappings"]}
	call.Input = network.Input("portmap").With(call.Input.JSON())
	command := w.node.Command(call)
	command.Args[0] = filepath.Join(w.node.CNIPath[0], "portmap")

	const attempts = 5
	var err error
	for range attempts {
		w.portmapCalls.Add(1)
		if err = w.node.Exec(command).Err(); err == nil {
			return nil
		}
		w.portmapRetries.Add(1)
	}
	return fmt.Errorf("portmap's %s of %s failed %d times: %w", verb, s.id, attempts, err)
}

var clientPortsUsed atomic.Uint32

// ask connects from the outside to a host port. The client's ports are counted,
// because a random one could meet an earlier flow and inherit its translation.
func (w *world) ask(p hostPort, ipv6 bool, timeout time.Duration) (lab.Answer, error) {
	const first, count = 30000, 30000
	from, to := lab.OutsideV4, lab.NodeV4
	if ipv6 {
		from, to = lab.OutsideV6, lab.NodeV6
	}
	flow := lab.Flow{
		Protocol: p.protocol(), Timeout: timeout,
		From: net.JoinHostPort(from, fmt.Sprint(first+clientPortsUsed.Add(1)%count)),
		To:   netip.AddrPortFrom(netip.MustParseAddr(to), uint16(p)).String(),
	}
	// bridge's ADD sets the bridge's MAC address, which makes the kernel drop its
	// neighbours and any packet that waits for one. Like TCP's SYN, the datagram is
	// sent again on the same flow, so a wrong binding stays wrong.
	const resendAfter = 3 * time.Second
	if flow.Protocol == lab.UDP && timeout > resendAfter {
		firstTry := flow
		firstTry.Timeout = resendAfter
		if answer, err := w.node.Outside.Probe(firstTry); !errors.Is(err, os.ErrDeadlineExceeded) {
			return answer, err
		}
		w.datagramsResent.Add(1)
	}
	return w.node.Outside.Probe(flow)
}

// verifyPort proves that a port reaches its owner, and no other container. The
// owner is nil if the port has none.
func (w *world) verifyPort(p hostPort, owner *slot, ipv6 bool) error {
	due := owner != nil && owner.serving()
	// A port that nobody serves may lead nowhere, so a short silence will do.
	timeout := 20 * time.Millisecond
	if due {
		timeout = 10 * time.Second
	}
	var answer lab.Answer
	var err error
	restored := w.restoresOver.Load()
	undisturbed := w.undisturbed(func() { answer, err = w.ask(p, ipv6, timeout) })
	if !undisturbed {
		w.unjudgedConnections.Add(1)
	} else if due {
		w.portsReached.Add(1)
	}

	port := fmt.Sprintf("%s port %d (IPv6: %t)", p.protocol(), p, ipv6)
	switch {
	case err == nil && owner != nil && answer.By == owner.id:
		return nil
	case w.restoresBegun.Load() != restored: // the old rules lead where they did
		return nil
	case err == nil:
		return fmt.Errorf("%s leads to the wrong container, %s; its owner: %s", port, answer.By, owner)
	case !due || !undisturbed:
		return nil
	}
	// These tell a lost packet from a lost rule.
	_, again := w.ask(p, ipv6, time.Second)
	rules, _ := w.node.Rules()
	naming := regexp.MustCompile(fmt.Sprintf(`.*(\b%d\b|-j CNI-HOSTPORT-DNAT).*`, p)).FindAllString(rules, -1)
	return fmt.Errorf("%s of %s is dead: %w\na second try works: %t; its rules:\n%s", port, owner, err, again == nil, strings.Join(naming, "\n"))
}

func (wk *worker) ownerOf(p hostPort) *slot {
	for _, s := range wk.slots {
		if s.container != nil && s.port == p {
			return s
		}
	}
	return nil
}

func (wk *worker) verifyOwnPort(p hostPort, ipv6 bool) error {
	return wk.verifyPort(p, wk.ownerOf(p), ipv6)
}

// publish calls portmap for a container with no port too, as a runtime does: that
// is how the wrapper learns that a returning ID has given its port up.
func (wk *worker) publish(s *slot) error {
	if s.published {
		return nil
	}
	wk.note("portmap ADD %s", s.id)
	return wk.callPortmap("ADD", s)
}

func (wk *worker) unpublish(s *slot) error {
	if s.container == nil || s.port == noPort {
		return nil
	}
	wk.note("portmap DEL %s", s.id)
	s.published = false
	return wk.callPortmap("DEL", s)
}
