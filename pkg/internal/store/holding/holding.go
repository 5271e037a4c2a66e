// Package holding is how ip-masq-kube, which holds the election and may change nothing on the node,
// talks to the watcher, which has the floating address and no token. It is a socket and no file,
// so that nothing said outlasts either of them: with one away, the address stays where it is.
package holding

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"
)

const (
	patience = 3 * time.Second
	maxBytes = 1 << 20
)

// Post is a floating address that this node may hold, or does.
type Post struct {
	// Address is the IPv4 one, which an IPv6 one follows.
	Address  netip.Addr
	Selector string
	Holds    bool
	// Unfit says why the node would serve badly, and Unable why it cannot take the address at all.
	Unfit, Unable string
}

// Holder is the watcher's side.
type Holder interface {
	Posts() ([]Post, error)
	// Answered reports whether another host answers ARP for the address.
	Answered(netip.Addr) (bool, error)
	// Hold says that the Lease was this node's at some time.
	Hold(address netip.Addr, confirmed time.Time) error
	Leave(netip.Addr) error
}

type verb string

const posts, answered, hold, leave verb = "posts", "answered", "hold", "leave"

type request struct {
	Verb      verb
	Address   netip.Addr
	Confirmed time.Time
}

type reply struct {
	Posts    []Post
	Answered bool
	Error    string
}

// Listen replaces the socket at path, and serves until the listener is closed.
func Listen(path string, h Holder) (io.Closer, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // if it is in the way, the next line says so
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				time.Sleep(patience) // it is out of descriptors
				continue
			}
			go serve(conn, h)
		}
	}()
	return listener, nil
}

func serve(conn net.Conn, h Holder) {
	defer func() { _ = conn.Close() }()
	var q request
	var r reply
	err := errors.Join(conn.SetDeadline(time.Now().Add(patience)), json.NewDecoder(io.LimitReader(conn, maxBytes)).Decode(&q))
	if err == nil {
		r, err = q.put(h)
	}
	if err != nil {
		r.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(r) // the client tells of a reply that did not come
}

func (q request) put(h Holder) (r reply, err error) {
	switch q.Verb {
	case posts:
		r.Posts, err = h.Posts()
	case answered:
		r.Answered, err = h.Answered(q.Address)
	case hold:
		err = h.Hold(q.Address, q.Confirmed)
	case leave:
		err = h.Leave(q.Address)
	default:
		err = fmt.Errorf("unknown request %.20q; use ip-masq and ip-masq-kube of one release", q.Verb)
	}
	return r, err
}

// Client is the Holder behind the socket at a path.
type Client string

func (c Client) ask(q request) (r reply, err error) {
	conn, err := net.DialTimeout("unix", string(c), patience)
	if err != nil {
		return r, err
	}
	defer func() { _ = conn.Close() }()
	if err := errors.Join(conn.SetDeadline(time.Now().Add(patience)), json.NewEncoder(conn).Encode(q)); err != nil {
		return r, err
	}
	if err := json.NewDecoder(io.LimitReader(conn, maxBytes)).Decode(&r); err != nil {
		return r, err
	}
	if r.Error != "" {
		return r, errors.New(r.Error)
	}
	return r, nil
}

// Posts implements Holder.
func (c Client) Posts() ([]Post, error) {
	r, err := c.ask(request{Verb: posts})
	return r.Posts, err
}

// Answered implements Holder.
func (c Client) Answered(address netip.Addr) (bool, error) {
	r, err := c.ask(request{Verb: answered, Address: address})
	return r.Answered, err
}

// Hold implements Holder.
func (c Client) Hold(address netip.Addr, confirmed time.Time) error {
	_, err := c.ask(request{hold, address, confirmed})
	return err
}

// Leave implements Holder.
func (c Client) Leave(address netip.Addr) error {
	_, err := c.ask(request{Verb: leave, Address: address})
	return err
}
