package learner

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"ip-masq/pkg/internal/input/dns"
)

// An exact name is looked up again when its TTL ends, within these bounds.
const soonest, latest = 5 * time.Second, 5 * time.Minute

// lookUpExactNames serves the clients whose own lookups the watcher does not see.
func (l *Learner) lookUpExactNames(ctx context.Context, found chan<- dns.Answer) {
	const atOnce = 16
	type outcome struct {
		name string
		wait time.Duration
	}
	due, done, running := map[string]time.Time{}, make(chan outcome, atOnce), 0
	tick := time.NewTicker(beatEvery)
	defer tick.Stop()
	for ctx.Err() == nil {
		s, now := l.scope.Load(), time.Now()
		for _, name := range s.hosts {
			if running < atOnce && !strings.HasPrefix(name, "*") && now.After(due[name]) {
				due[name] = now.Add(latest)
				running++
				go func() {
					done <- outcome{name, lookUp(ctx, slices.Concat(s.resolvers, nodeResolvers(), l.podResolvers), name, found)}
				}()
			}
		}
		select {
		case <-ctx.Done():
		case <-tick.C:
		case o := <-done:
			due[o.name] = time.Now().Add(o.wait)
			running--
		}
	}
}

// lookUp takes the first resolver that has addresses for the name, and returns when to ask again.
func lookUp(ctx context.Context, resolvers []netip.Addr, name string, found chan<- dns.Answer) time.Duration {
	const afterFailure = 30 * time.Second
	for i, resolver := range resolvers {
		if slices.Contains(resolvers[:i], resolver) {
			continue
		}
		var ttls []time.Duration
		for _, ipv6 := range []bool{false, true} {
			answer, err := dns.Ask(ctx, resolver, name, ipv6)
			if err != nil {
				break
			}
			for _, record := range answer.Records {
				ttls = append(ttls, record.TTL)
			}
			select {
			case found <- answer:
			case <-ctx.Done():
			}
		}
		if ttls != nil {
			return min(max(slices.Min(ttls), soonest), latest)
		}
	}
	return afterFailure
}
