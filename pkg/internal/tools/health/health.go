// Package health is what a watcher adds to the kernel's own probing of gateways.
package health

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
)

const (
	interval = time.Second
	// A check ends before the next is due.
	patience = 900 * time.Millisecond
)

type checker struct {
	node *node.Node
	log  *slog.Logger
	// failing holds the VNIs of the served tunnels whose last check failed.
	failing map[uint32]bool
}

// Run keeps a gateway from answering probes while its check fails, and has a
// sender's kernel start again at once on a gateway that it has just given up.
func Run(ctx context.Context, dataDir string, log *slog.Logger) {
	c := checker{node.Open(dataDir, log), log, map[uint32]bool{}}
	for tick := time.Tick(interval); ; {
		_ = c.node.Peek(func(v *node.View) error { // the next sync tells of an error
			c.round(ctx, v)
			return nil
		})
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

func (c checker) round(ctx context.Context, v *node.View) {
	l := v.State.Paths
	if l == nil {
		return
	}
	var checks sync.WaitGroup
	results := make([]error, len(l.Tunnels))
	for i, t := range l.Tunnels {
		if t.Check.IsValid() {
			checks.Go(func() { results[i] = connect(ctx, t) })
		}
		for _, f := range plan.Families() {
			if !t.IsServed() && l.Carries(t, f) {
				_, _ = v.Kernel.Paths().Answers(t, f, true) // without it the kernel starts again within 5 s
			}
		}
	}
	checks.Wait()
	for i, t := range l.Tunnels {
		if ctx.Err() == nil && (results[i] != nil || c.failing[t.VNI]) {
			c.withhold(t, results[i])
		}
	}
}

// connect uses the fixed address if the node holds it, since the far end may allow only that.
func connect(ctx context.Context, t egress.Tunnel) error {
	dialer := net.Dialer{Timeout: patience}
	if to, _ := t.Node.Source(plan.FamilyOf(t.Check.Addr())); to.IsValid() && links.IsLocal(to) {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(to, 0))
	}
	conn, err := dialer.DialContext(ctx, "tcp", t.Check.String())
	if err != nil {
		return err
	}
	// With no TIME_WAIT, a check a second ties up no ports.
	return errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close())
}

func (c checker) withhold(t egress.Tunnel, failure error) {
	err := c.node.Withhold(t, failure != nil)
	switch was := c.failing[t.VNI]; {
	case err != nil && !was:
		c.log.Error("the gateway's check fails, but senders cannot be told", "gateway", t.Gateway, "check", failure, "error", err)
	case failure == nil:
		c.log.Info("the gateway's check passes again", "gateway", t.Gateway)
	case !was:
		c.log.Warn("the gateway's check fails, so senders are to avoid this node", "gateway", t.Gateway, "error", failure)
	}
	c.failing[t.VNI] = failure != nil
}
