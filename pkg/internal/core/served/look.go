package served

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
)

// Sender is a container from which a test packet can be sent.
type Sender struct {
	*records.Record
	// Path is the runtime's name for its network namespace, if that is known.
	Path string
	// New is set during its ADD.
	New bool
}

// ErrNoContainer means that there was none to send from.
var ErrNoContainer = errors.New("the network has no running container")

// look sends from the oldest containers, whose links are the likeliest to be
// ready. One answer, IPv4's where there is one, holds for both families.
func look(store records.Store, senders []Sender) (facts.Answer, error) {
	const mostTries = 2
	failure := ErrNoContainer
	for _, is4 := range []bool{true, false} {
		tries := 0
		for _, sender := range senders {
			i := slices.IndexFunc(sender.Addresses, func(own netip.Prefix) bool {
				return own.Addr().Is4() == is4 && !slices.Contains(sender.Lost, own.Addr())
			})
			if i < 0 || tries == mostTries {
				continue
			}
			tries++
			answer, err := sender.send(sender.Addresses[i].Addr(), decoy(store, sender.Addresses[i]))
			if err == nil {
				return answer, nil
			}
			if errors.Is(failure, ErrNoContainer) {
				failure = err
			}
		}
	}
	return "", failure
}

func (s Sender) send(from, decoy netip.Addr) (facts.Answer, error) {
	patience := 200 * time.Millisecond
	if s.New && !slices.ContainsFunc(s.Addrs(), netip.Addr.Is4) {
		// The node's end of a new link answers no neighbour solicitation until its address is settled.
		patience = 2500 * time.Millisecond
	}
	origin, err := tracer.Open(tracer.Container{HostLink: s.HostLink, Path: s.Path}, from, tracer.Public(from))
	if err != nil {
		return "", err
	}
	defer func() { _ = origin.Namespace.Close() }()
	translated, err := tracer.OthersTranslate(origin, from, decoy, patience)
	switch {
	case err != nil:
		return "", err
	case translated:
		return facts.Masqueraded, nil
	}
	return facts.Untouched, nil
}

// decoy returns an address of a container's range that is no container's: the
// subnet's first, or where there is no subnet the nearest that is free.
func decoy(store records.Store, own netip.Prefix) netip.Addr {
	addr := own.Addr()
	candidate := own.Masked().Addr()
	for distance := byte(1); distance != 0 && (candidate == addr || store.Claimant(candidate) != ""); distance++ {
		raw := addr.AsSlice()
		raw[len(raw)-1] ^= distance
		candidate, _ = netip.AddrFromSlice(raw)
	}
	return candidate
}
