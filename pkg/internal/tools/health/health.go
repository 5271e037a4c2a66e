// Package health keeps senders away from a gateway that cannot carry their connections.
package health

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/tools/holder"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const (
	interval = time.Second
	// A check ends before the next is due.
	patience = 900 * time.Millisecond
)

type checker struct {
	node *node.Node
	log  *slog.Logger
	// served is by VNI.
	served map[uint32]*served
	// saidBlind is set once it has logged that it cannot trace.
	saidBlind bool
}

// served is what is known of a tunnel of which this node is the gateway.
type served struct {
	egress.Tunnel
	forwarders []*forwarder
	// checkFailure is this round's, and checkFails what was last logged.
	checkFailure           error
	checkFails, isWithheld bool
	// failedAsHolder is when the check last failed from an elected address, unless it has passed since.
	failedAsHolder time.Time
}

// Run keeps a gateway from answering probes while its check fails, or in a family that it cannot forward.
// It also looks after the floating addresses for which a Lease elects a fit holder.
func Run(ctx context.Context, dataDir string, log *slog.Logger) {
	c := &checker{node: node.Open(dataDir, log), log: log, served: map[uint32]*served{}}
	defer c.follow(nil)
	elected := holder.Holder{Socket: facts.Store{Dir: dataDir}.Cluster().HolderSocket(), Log: log}
	defer elected.Follow(nil)
	for tick := time.Tick(interval); ; {
		_ = c.node.Peek(func(v *node.View) error { // the next sync tells of an error
			c.round(ctx, v)
			elected.Follow(c.candidacies())
			return nil
		})
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

func (c *checker) round(ctx context.Context, v *node.View) {
	l := v.State.Paths
	c.follow(l)
	var running sync.WaitGroup
	var readingPolicies sync.Mutex
	for _, s := range c.served {
		s.checkFailure = nil
		if s.Floats {
			v.Paths.LoosenIfStale(s.Tunnel)
		}
		if s.Check.IsValid() {
			running.Go(func() { s.checkFailure = s.check(ctx) })
		}
		for _, f := range s.forwarders {
			if s.isElectedHolder() {
				f.due = time.Time{} // it has 3 s to hand over
			}
			running.Go(func() {
				f.blind = f.judge(func() []policy.Flow {
					readingPolicies.Lock()
					defer readingPolicies.Unlock()
					return trace.Served(v.Revisions, l, f.tunnel, f.family)
				})
			})
		}
	}
	running.Wait()
	for _, s := range c.served {
		if ctx.Err() == nil {
			c.report(s)
			c.withhold(s)
		}
	}
}

// follow takes up the tunnels that a layout serves, and lets go of the others. l may be nil.
func (c *checker) follow(l *egress.Layout) {
	before := c.served
	c.served = map[uint32]*served{}
	if l != nil {
		for _, t := range l.Served() {
			s := before[t.VNI]
			if s == nil {
				s = &served{}
			}
			s.follow(l, t)
			c.served[t.VNI] = s
			delete(before, t.VNI)
		}
	}
	for _, s := range before {
		s.close()
	}
}

// follow keeps what it has heard when the policy or the device is another, so that an edit does not bring back a closed gateway.
func (s *served) follow(l *egress.Layout, t egress.Tunnel) {
	s.Tunnel = t
	for _, family := range l.Families() {
		if l.Carries(t, family) && !slices.ContainsFunc(s.forwarders, func(f *forwarder) bool { return f.family == family }) {
			s.forwarders = append(s.forwarders, &forwarder{family: family})
		}
	}
	link := links.Find(t.Device()).Index
	for _, f := range s.forwarders {
		if f.link != link {
			f.close()
		}
		f.tunnel, f.link = t, link
	}
}

func (s *served) close() {
	for _, f := range s.forwarders {
		f.close()
	}
}

// connect uses the fixed address if the node holds it, since the far end may allow only that.
func connect(ctx context.Context, t egress.Tunnel) error {
	dialer := net.Dialer{Timeout: patience}
	switch to, _ := t.Node.Source(plan.FamilyOf(t.Check.Addr())); {
	case to.IsValid() && links.IsLocal(to):
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(to, 0))
	case t.Floats && !links.IsLocal(t.Local):
		return nil // a standby cannot tell, and must stay fit to take over
	}
	if i := slices.IndexFunc(t.Shared, func(to netip.Addr) bool { return !links.IsLocal(to) }); i >= 0 {
		return fmt.Errorf("this node lacks %s, which another of the gateway's nodes may have", t.Shared[i])
	}
	conn, err := dialer.DialContext(ctx, "tcp", t.Check.String())
	if err != nil {
		return err
	}
	// With no TIME_WAIT, a check a second ties up no ports.
	return errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close())
}

// report logs what has changed.
func (c *checker) report(s *served) {
	switch fails := s.checkFailure != nil; {
	case fails && !s.checkFails:
		c.log.Warn("the gateway's check fails, so senders are to avoid this node", "gateway", s.Gateway, "error", s.checkFailure)
	case !fails && s.checkFails:
		c.log.Info("the gateway's check passes again", "gateway", s.Gateway)
	}
	s.checkFails = s.checkFailure != nil
	for _, f := range s.forwarders {
		switch fails := f.failure != nil; {
		case fails && !f.saidFailure:
			c.log.Warn("this node cannot forward, so senders are to avoid it; ip-masq doctor has the remedy", "gateway", s.Gateway, "error", f.failure)
		case !fails && f.saidFailure:
			c.log.Info("this node forwards again", "gateway", s.Gateway, "family", int(f.family))
		}
		f.saidFailure = f.failure != nil
		// A missing device is the next sync's to tell of.
		if f.blind != nil && f.link != 0 && !c.saidBlind {
			c.log.Warn("cannot tell whether this node forwards, so senders go on using it", "gateway", s.Gateway, "error", f.blind)
			c.saidBlind = true
		}
	}
}

// withhold is repeated, since the kernel answers again a few seconds after the last.
func (c *checker) withhold(s *served) {
	var families []plan.Family
	for _, f := range s.forwarders {
		if s.checkFails || f.failure != nil {
			families = append(families, f.family)
		}
	}
	if families == nil && !s.isWithheld {
		return
	}
	if err := c.node.WithholdFamilies(s.Tunnel, families); err != nil && !s.isWithheld {
		c.log.Error("senders cannot be told to avoid this node", "gateway", s.Gateway, "error", err)
	}
	s.isWithheld = families != nil
}
