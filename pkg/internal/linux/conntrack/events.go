package conntrack

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
)

// ErrLost means that the kernel had to drop events. More may be read.
var ErrLost = errors.New("connections came faster than they were read")

// Events is a subscription to new flows.
type Events struct {
	// Drained is when the queue was last seen empty. The kernel puts no time on
	// an event, so all that is known is that it came after this.
	Drained time.Time

	conn nfnetlink.Conn
}

// CheckEvents returns an error if the kernel is set to send none.
func CheckEvents() error {
	if setting, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_events"); strings.TrimSpace(string(setting)) == "0" {
		return errors.New("the kernel sends no conntrack events; run: sysctl -w net.netfilter.nf_conntrack_events=1")
	}
	return nil
}

// Listen subscribes.
func Listen() (*Events, error) {
	const queueBytes = 16 << 20
	e := &Events{Drained: time.Now()}
	// A request loads the module, where a subscription alone would hear nothing.
	err := errors.Join(dump(&e.conn, nfnetlink.Message{Type: msgGet}, nil), CheckEvents())
	e.Close()
	if err != nil {
		return nil, err
	}
	if err := e.conn.Subscribe(groupNew, queueBytes); err != nil {
		e.Close()
		return nil, fmt.Errorf("subscribing to conntrack events: %w", err)
	}
	return e, nil
}

// Close ends the subscription.
func (e *Events) Close() { e.conn.Close() }

// Next passes on the next flow, waiting a tenth of a second at most.
func (e *Events) Next(visit func(Flow)) error {
	const waitMS = 100
	asked, empty := time.Now(), true
	pass := func(m nfnetlink.Message) {
		empty = false
		visitReal(m, visit)
	}
	err := e.conn.Events(0, pass)
	if err == nil && empty {
		e.Drained = asked
		err = e.conn.Events(waitMS, pass)
	}
	if errors.Is(err, unix.ENOBUFS) {
		return ErrLost
	}
	if err != nil {
		return fmt.Errorf("reading conntrack events: %w", err)
	}
	return nil
}
