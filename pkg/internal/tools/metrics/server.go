package metrics

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

// This is not net/http because linking that adds about half a millisecond to
// every start of the binary, and so to every container's. A scraper and a
// health probe need only one GET for each connection.

const (
	maxConnections = 64
	maxHeadBytes   = 16 << 10
	ioTimeout      = 10 * time.Second
	acceptPause    = 100 * time.Millisecond
)

// Server answers GET and HEAD for /metrics and /healthz.
type Server struct {
	// Metrics returns Prometheus text. Scrapes that overlap share one call.
	Metrics func() (string, error)
	// Health returns nil while all is well.
	Health func() error

	scrapes singleflight.Group
}

// Serve answers on listener until ctx ends, and then closes it.
func (s *Server) Serve(ctx context.Context, listener net.Listener) {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	var handlers sync.WaitGroup
	defer handlers.Wait()

	// A new connection ends the oldest, so idle ones cannot shut out a probe.
	var recent [maxConnections]net.Conn
	for i := 0; ; i = (i + 1) % maxConnections {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, say
			time.Sleep(acceptPause)
			continue
		}
		if recent[i] != nil {
			_ = recent[i].Close()
		}
		recent[i] = conn
		handlers.Go(func() {
			defer func() { _ = conn.Close() }()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			s.answer(conn)
		})
	}
}

// answer has nobody to report a broken connection to, and so drops those errors.
func (s *Server) answer(conn net.Conn) {
	_ = conn.SetReadDeadline(time.Now().Add(ioTimeout))
	method, path, ok := readRequest(conn)
	status, body := "400 Bad Request", "not an HTTP/1 request\n"
	if ok {
		status, body = s.route(method, path)
	}
	head := fmt.Sprintf("HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"+
		"Content-Length: %d\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n", status, len(body))
	if method == "HEAD" {
		body = ""
	}
	_ = conn.SetWriteDeadline(time.Now().Add(ioTimeout))
	_, _ = io.WriteString(conn, head+body)
}

func readRequest(conn io.Reader) (method, path string, ok bool) {
	lines := bufio.NewScanner(io.LimitReader(conn, maxHeadBytes))
	lines.Scan()
	words := strings.Fields(lines.Text())
	if len(words) != 3 || !strings.HasPrefix(words[2], "HTTP/1.") {
		return "", "", false
	}
	path, _, _ = strings.Cut(words[1], "?")
	for lines.Scan() {
		if lines.Text() == "" {
			return words[0], path, true
		}
	}
	return "", "", false
}

func (s *Server) route(method, path string) (status, body string) {
	switch {
	case method != "GET" && method != "HEAD":
		return "405 Method Not Allowed", "use GET\n"
	case path == "/healthz":
		if err := s.Health(); err != nil {
			return "503 Service Unavailable", err.Error() + "\n"
		}
		return "200 OK", "ok\n"
	case path == "/metrics":
		text, err, _ := s.scrapes.Do(path, func() (any, error) { return s.Metrics() })
		if err != nil {
			return "500 Internal Server Error", err.Error() + "\n"
		}
		return "200 OK", fmt.Sprint(text)
	}
	return "404 Not Found", "use /metrics or /healthz\n"
}
