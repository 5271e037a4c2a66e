// Package holder puts a floating address on the node while ip-masq-kube says that its
// Lease is this node's, and announces it. It takes it off only when it learns of another holder.
package holder

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"ip-masq/pkg/internal/linux/arp"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/store/holding"
)

// Candidacy is a gateway with a nodeSelector and a floating address, for which the node has its rules.
type Candidacy struct {
	Gateway, Selector string
	// Addresses holds the IPv4 one, and perhaps an IPv6 one after it.
	Addresses []netip.Addr
	// Unfit says so while its check fails, or the node cannot forward.
	Unfit string
}

// Holder looks after all of a node's such addresses.
type Holder struct {
	// Socket is the path at which ip-masq-kube looks for it.
	Socket string
	Log    *slog.Logger

	mu        sync.Mutex
	posts     map[netip.Addr]*post
	listener  io.Closer
	lastFault string
}

type post struct {
	Candidacy
	// confirmed is when the Lease was last known to be this node's, and outvoted when another's.
	confirmed, outvoted time.Time
	// announcer is open while the node holds the address.
	announcer *arp.Conn
}

// Follow is called each second with the node's candidacies, and with none at the end.
// It removes no address: a sync does that when the gateway goes.
func (h *Holder) Follow(all []Candidacy) {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := h.posts
	h.posts = map[netip.Addr]*post{}
	for _, c := range all {
		p := before[c.Addresses[0]]
		if p == nil {
			p = &post{}
		}
		p.Candidacy, h.posts[c.Addresses[0]] = c, p
		delete(before, c.Addresses[0])
	}
	for _, p := range before {
		p.fallSilent()
	}
	var fault string
	if err := errors.Join(h.listen(), h.resume()); err != nil {
		fault = err.Error()
	}
	if fault != "" && fault != h.lastFault {
		h.Log.Error("cannot look after a floating address", "error", fault)
	}
	h.lastFault = fault
}

// listen keeps the socket there just while there is a post.
func (h *Holder) listen() (err error) {
	if h.listener != nil {
		if _, lost := os.Stat(h.Socket); lost != nil || len(h.posts) == 0 {
			_ = h.listener.Close()
			h.listener = nil
		}
	}
	if h.listener == nil && len(h.posts) > 0 {
		h.listener, err = holding.Listen(h.Socket, h)
	}
	return err
}

// resume announces what the node holds from before this process, or from before its link went down.
func (h *Holder) resume() error {
	if len(h.posts) == 0 {
		return nil
	}
	present, err := routing.ListAddresses()
	for address, p := range h.posts {
		if held, found := present.Held(address); found {
			err = errors.Join(err, h.announce(p, held.Link))
		}
	}
	return err
}

// Posts implements holding.Holder.
func (h *Holder) Posts() (all []holding.Post, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	present, err := routing.ListAddresses()
	if err != nil {
		return nil, err
	}
	for address, p := range h.posts {
		told := holding.Post{Address: address, Selector: p.Selector, Unfit: p.Unfit}
		_, told.Holds = present.Held(address)
		if _, err := Links(present, p.Addresses); err != nil {
			told.Unable = err.Error()
		}
		all = append(all, told)
	}
	return all, nil
}

// Links returns the link for each of some floating addresses, or why the node cannot hold them.
func Links(present routing.LinkAddresses, addresses []netip.Addr) (links []int, err error) {
	for _, address := range addresses {
		link, err := present.LinkFor(address)
		if err == nil {
			_, err = arp.Usable(link)
		}
		if err != nil {
			return nil, err
		}
		links = append(links, link)
	}
	return links, nil
}

// post refuses any address but one of the policy's.
func (h *Holder) post(address netip.Addr) (*post, error) {
	if p := h.posts[address]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("this node's policy does not let it hold %s", address)
}

// Answered implements holding.Holder.
func (h *Holder) Answered(address netip.Addr) (bool, error) {
	h.mu.Lock()
	_, err := h.post(address)
	h.mu.Unlock()
	if err != nil {
		return false, err
	}
	present, err := routing.ListAddresses()
	if err != nil {
		return false, err
	}
	link, err := present.LinkFor(address)
	if err != nil {
		return false, err
	}
	conn, err := arp.Open(link)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	return conn.Answered(address)
}

// Hold implements holding.Holder.
func (h *Holder) Hold(address netip.Addr, confirmed time.Time) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	p, err := h.post(address)
	if err != nil {
		return err
	}
	// From here on it goes by the monotonic clock.
	confirmed = time.Now().Add(-max(time.Since(confirmed), 0))
	if confirmed.Before(p.outvoted) {
		return nil
	}
	p.confirmed = confirmed
	present, err := routing.ListAddresses()
	if err != nil {
		return err
	}
	links, err := Links(present, p.Addresses)
	if err != nil {
		return err
	}
	// The IPv4 one comes last, since senders go by that.
	for i, addr := range slices.Backward(p.Addresses) {
		if _, found := present.Held(addr); found {
			continue
		}
		if err := routing.Hold(addr, links[i]); err != nil {
			return err
		}
		h.Log.Info("this node has the Lease, and takes the floating address", "gateway", p.Gateway, "address", addr)
	}
	return h.announce(p, links[0])
}

// Leave implements holding.Holder.
func (h *Holder) Leave(address netip.Addr) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	p, err := h.post(address)
	if err != nil {
		return err
	}
	return h.leave(p, "ip-masq-kube has lost or released the Lease")
}

func (h *Holder) leave(p *post, why string) error {
	if p.announcer != nil {
		h.Log.Info("this node lets go of the floating address", "gateway", p.Gateway, "address", p.Addresses[0], "why", why)
	}
	p.fallSilent()
	return routing.Release(func(addr netip.Addr) bool { return slices.Contains(p.Addresses, addr) })
}
