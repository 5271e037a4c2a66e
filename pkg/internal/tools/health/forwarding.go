package health

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

// traceInterval is the time between two traces of a tunnel that forwards.
const traceInterval = 3 * time.Second

// forwarder judges one family of a served tunnel by traces. A firewall may rightly
// let out less than the policy chooses, so a made-up connection can only show that
// the tunnel works. That it does not takes one that a sender has really brought.
type forwarder struct {
	tunnel egress.Tunnel
	family plan.Family
	link   uint32

	// heard holds the last few real connections, and good the one that passed last.
	heard    []policy.Flow
	good     policy.Flow
	arrivals *arrivals
	due      time.Time

	// blind says why the last round could not tell.
	failure, blind error
	saidFailure    bool
}

func (f *forwarder) close() {
	if f.arrivals != nil {
		f.arrivals.close()
		f.arrivals = nil
	}
}

// judge sets failure. Its error says why it could not tell.
func (f *forwarder) judge(madeUp func() []policy.Flow) error {
	isNews := f.hear()
	if f.failure == nil && !isNews && time.Now().Before(f.due) {
		return nil
	}
	f.due = time.Now().Add(traceInterval)
	if f.good.Source.IsValid() && !isNews {
		switch a := f.try(f.good); {
		case a.passes():
			f.failure = nil
			return nil
		case a.isLost() && a.loss.Cause == trace.NotForwarding:
			// No other would pass, and each such trace takes a second.
			return f.conclude([]attempt{a})
		}
	}

	flows := slices.Concat(f.heard, madeUp())
	attempts := make([]attempt, len(flows))
	var running sync.WaitGroup
	for i, flow := range flows {
		running.Go(func() { attempts[i] = f.try(flow) })
	}
	running.Wait()
	return f.conclude(attempts)
}

// hear reports whether a connection has come that it did not know.
func (f *forwarder) hear() (isNews bool) {
	const most = 3
	if f.arrivals == nil {
		return false
	}
	for _, flow := range f.arrivals.drain() {
		if !slices.Contains(f.heard, flow) {
			f.heard, isNews = append(f.heard, flow), true
			f.heard = f.heard[max(0, len(f.heard)-most):]
		}
	}
	return isNews
}

func (f *forwarder) conclude(attempts []attempt) (err error) {
	// While the tunnel was not heard, others may have come that still pass.
	wasHeard := f.arrivals != nil
	f.good, f.failure = policy.Flow{}, nil
	if i := slices.IndexFunc(attempts, attempt.passes); i >= 0 {
		f.good = attempts[i].flow
	}
	if slices.Contains(f.heard, f.good) {
		f.close()
		return nil
	}
	if !wasHeard {
		f.arrivals, err = listen(f.link, f.family)
		f.due = time.Time{}
	}
	for _, a := range attempts {
		switch {
		case a.err != nil:
			err = a.err
		case f.good.Source.IsValid() || f.failure != nil || !a.isLost():
		case a.loss.Cause == trace.NotForwarding, wasHeard && slices.Contains(f.heard, a.flow):
			f.failure = lossError(a)
		}
	}
	return err
}

type attempt struct {
	flow policy.Flow
	// leaves is set if the first packet got out.
	leaves bool
	loss   *trace.Loss
	err    error
}

func (f *forwarder) try(flow policy.Flow) attempt {
	trip, err := trace.Through(f.tunnel, flow)
	if err != nil {
		return attempt{flow: flow, err: err}
	}
	return attempt{flow: flow, leaves: trip.Leaves(), loss: trace.LossOn(trip)}
}

func (a attempt) passes() bool { return a.leaves && a.loss == nil }

// isLost is false for a connection that the tunnel rightly does not admit.
func (a attempt) isLost() bool { return a.loss != nil && !a.loss.IsUnadmitted() }

// lossError is put into words only when it is logged, since that may take a process.
type lossError attempt

func (e lossError) Error() string {
	return fmt.Sprint(trace.Describe(e.flow), " ", e.loss.OfConnection())
}
