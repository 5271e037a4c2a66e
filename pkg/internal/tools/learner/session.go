package learner

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/input/dns"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/dnshold"
	"ip-masq/pkg/internal/store/learnt"
)

const (
	beatEvery = 500 * time.Millisecond
	// A reply waits this long for a pause to end or for lost rules to return, and is looked at this often.
	patience, retry = 3 * time.Second, 2 * time.Millisecond
)

// session is one hold of the queue. One goroutine does all of it, the heartbeat
// too, so that a session which hangs anywhere stops showing that it is alive.
type session struct {
	*Learner
	kernel  *dnshold.Watcher
	store   learnt.Store
	current *scope
	shelf   *shelf
	trust   trust
	streams streams
	report  report
	held    []*reply
	beaten  time.Time
	// found spares the packets of one batch asking the records again.
	found map[netip.Addr]*book
}

// reply is a packet that has addresses of listed names.
type reply struct {
	id      uint32
	asker   netip.Addr
	answers []dns.Answer
	// stream is nil for UDP.
	stream *stream
	since  time.Time
}

func newSession(l *Learner, kernel *dnshold.Watcher) *session {
	store := learnt.Store{Dir: l.dataDir}
	return &session{
		Learner: l, kernel: kernel, store: store, shelf: newShelf(store, kernel),
		trust: trust{pod: l.podResolvers}, streams: streams{}, found: map[netip.Addr]*book{}, report: report{Status: store.Status(), log: l.log},
	}
}

func (s *session) run(ctx context.Context) error {
	lookups, stop := context.WithCancel(ctx)
	defer stop()
	answers := make(chan dns.Answer, 256)
	go s.lookUpExactNames(lookups, answers)
	var err error
	for ctx.Err() == nil && err == nil {
		s.follow(s.scope.Load())
		if now := time.Now(); now.Sub(s.beaten) >= beatEvery {
			s.beat()
			s.beaten = now
			s.keepHouse(now)
		}
		s.share(answers)
		err = s.turn(beatEvery / 4)
	}
	s.kernel.Retire()
	// What was queued a moment ago is served, and not lost.
	return errors.Join(err, s.turn(10*time.Millisecond), s.report.save(s.store))
}

func (s *session) beat() {
	s.kernel.Beat()
	done := map[uint32]bool{0: true}
	for _, asker := range s.kernel.BridgedAskers() {
		if b := s.shelf.bookOf(asker); b != nil && !done[b.bridge] {
			done[b.bridge] = true
			s.kernel.BeatOn(b.bridge)
		}
	}
}

// turn serves the packets that come within a time.
func (s *session) turn(wait time.Duration) error {
	if len(s.held) > 0 {
		wait = retry
	}
	clear(s.found)
	if err := s.kernel.Receive(wait, s.inspect); err != nil {
		return err
	}
	// Again, so that no address is written down for a record that has since been replaced.
	clear(s.found)
	s.settle(time.Now())
	return s.kernel.Flush()
}

func (s *session) bookOf(addr netip.Addr) *book {
	if s.found[addr] == nil {
		s.found[addr] = s.shelf.bookOf(addr)
	}
	return s.found[addr]
}

func (s *session) follow(next *scope) {
	if next != s.current {
		s.current = next
		s.shelf.follow(s.host(), next)
	}
}

// share gives all containers what the watcher's own lookups have found.
func (s *session) share(answers <-chan dns.Answer) {
	var err error
	for range len(answers) {
		err = errors.Join(err, s.shelf.learn(s.shelf.shared, []dns.Answer{<-answers}, time.Now()))
	}
	if failure := s.shelf.shared.publish(); !errors.Is(failure, errPaused) {
		err = errors.Join(err, failure)
	}
	s.report.warn("cannot store the addresses that the node looked up for hosts", err)
}

func (s *session) keepHouse(now time.Time) {
	s.shelf.review(now)
	s.streams.forgetIdle(now)
	s.report.warn("cannot write the status of hosts", s.report.save(s.store))
}

// inspect decides a packet at once, unless there is something to learn from it.
func (s *session) inspect(queued nfnetlink.Queued) {
	now := time.Now()
	packet, ok := dns.ParsePacket(queued.Data)
	var b *book
	if ok {
		b = s.bookOf(packet.To.Addr())
	}
	if b == nil {
		s.kernel.Decide(queued.ID, true)
		return
	}
	// What a container sends itself may claim any source.
	isOwn := queued.In != 0 && queued.In == b.link
	if from := packet.From.Addr(); isOwn || !slices.Contains(b.resolvers, from) && !s.trust.has(from, now) {
		if len(packet.Payload) > 0 {
			s.report.note(b.key, from, now)
		}
		s.kernel.Decide(queued.ID, true)
		return
	}
	r, accept := &reply{id: queued.ID, asker: packet.To.Addr(), since: now}, true
	if packet.IsTCP {
		r.stream, r.answers, accept = s.streams.take(packet, now)
	} else {
		r.answers = []dns.Answer{dns.ParseAnswer(packet.Payload)}
	}
	r.answers = slices.DeleteFunc(r.answers, func(a dns.Answer) bool { return b.hosts.Among(a.Names) == "" })
	switch {
	case len(r.answers) == 0:
		s.kernel.Decide(queued.ID, accept)
	case packet.IsFragment:
		s.report.fail(b.key, errFragment, now)
		s.kernel.Decide(queued.ID, false)
	default:
		r.stream.hold()
		s.held = append(s.held, r)
	}
}

var errFragment = errors.New("a reply crosses the bridge in fragments; load br_netfilter, or lower the resolver's UDP size")

// settle writes and commits once for each container, however many of its replies wait.
func (s *session) settle(now time.Time) {
	if len(s.held) == 0 {
		return
	}
	books, failures := make([]*book, len(s.held)), make([]error, len(s.held))
	for i, r := range s.held {
		if books[i] = s.bookOf(r.asker); books[i] != nil {
			failures[i] = s.shelf.learn(books[i], r.answers, now)
		}
	}
	published := map[*book]error{nil: nil}
	var waiting []*reply
	for i, r := range s.held {
		b := books[i]
		if _, done := published[b]; !done {
			published[b] = b.publish()
		}
		err := errors.Join(failures[i], published[b])
		if failures[i] == nil && (errors.Is(err, errPaused) || errors.Is(err, dnshold.ErrNoSet)) && now.Sub(r.since) < patience {
			waiting = append(waiting, r)
			continue
		}
		if err != nil {
			s.report.fail(b.key, err, now)
		}
		r.stream.release(err == nil)
		s.kernel.Decide(r.id, err == nil)
	}
	s.held = waiting
}
