package lab

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"
)

// Echo has a client send size bytes over TCP to an address of h, which sends them
// back. h must not listen on that port yet. It returns the source that h saw.
func (h *Host) Echo(client *Host, to string, size int64) (source netip.Addr, err error) {
	var listener net.Listener
	config := net.ListenConfig{Control: allowAnySource}
	config.SetMultipathTCP(false)
	if err := h.Do(func() (err error) { listener, err = config.Listen(context.Background(), TCP, to); return err }); err != nil {
		return source, err
	}
	defer func() { err = errors.Join(err, listener.Close()) }()
	seen := make(chan netip.Addr, 1)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			seen <- conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
			_, _ = io.Copy(conn, conn) // a failure shows at the client
			_ = conn.Close()
		}
	}()
	conn, err := client.Dial(Flow{To: to})
	if err != nil {
		return source, err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	if err := conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		return source, err
	}
	go func() { _, _ = conn.Write(make([]byte, size)) }() // a failure shows in the reading
	if _, err := io.CopyN(io.Discard, conn, size); err != nil {
		return source, err
	}
	return <-seen, nil
}
