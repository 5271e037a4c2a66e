package dns

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// Ask looks up a name's IPv4 or IPv6 addresses at one resolver. Go's own
// resolver would tell neither their TTL nor the names in between.
func Ask(ctx context.Context, resolver netip.Addr, name string, ipv6 bool) (Answer, error) {
	question := dnsmessage.Question{Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}
	if ipv6 {
		question.Type = dnsmessage.TypeAAAA
	}
	var err error
	if question.Name, err = dnsmessage.NewName(name + "."); err != nil {
		return Answer{}, err
	}
	query := dnsmessage.Message{Header: dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true}, Questions: []dnsmessage.Question{question}}
	reply, header, err := exchange(ctx, "udp", resolver, query)
	if err == nil && header.Truncated {
		reply, _, err = exchange(ctx, "tcp", resolver, query)
	}
	if err != nil {
		return Answer{}, err
	}
	answer := ParseAnswer(reply)
	if len(answer.Names) == 0 || answer.Names[0] != name {
		return Answer{}, errNotAsked
	}
	return answer, nil
}

var errNotAsked = errors.New("the reply is not to our question")

func exchange(ctx context.Context, network string, resolver netip.Addr, query dnsmessage.Message) (reply []byte, header dnsmessage.Header, err error) {
	const port, patience = 53, 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, netip.AddrPortFrom(resolver, port).String())
	if err != nil {
		return nil, header, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	message, err := query.Pack()
	if err != nil {
		return nil, header, err
	}
	if network == "tcp" {
		reply, err = overStream(conn, message)
	} else {
		reply, err = inDatagram(conn, message)
	}
	if err != nil {
		return nil, header, err
	}
	header, err = new(dnsmessage.Parser).Start(reply)
	if err == nil && header.ID != query.ID {
		err = errNotAsked
	}
	return reply, header, err
}

func inDatagram(conn net.Conn, message []byte) ([]byte, error) {
	if _, err := conn.Write(message); err != nil {
		return nil, err
	}
	reply := make([]byte, 4096)
	n, err := conn.Read(reply)
	return reply[:n], err
}

func overStream(conn net.Conn, message []byte) ([]byte, error) {
	if _, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...)); err != nil {
		return nil, err
	}
	var length [2]byte
	if _, err := io.ReadFull(conn, length[:]); err != nil {
		return nil, err
	}
	reply := make([]byte, binary.BigEndian.Uint16(length[:]))
	_, err := io.ReadFull(conn, reply)
	return reply, err
}
