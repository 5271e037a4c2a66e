package metrics

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// serve runs s on loopback. The test's end proves that it stops when told.
func serve(t *testing.T, s *Server) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() { s.Serve(ctx, listener); close(done) }()
	t.Cleanup(func() { cancel(); <-done })
	return listener.Addr().String()
}

func ask(t *testing.T, method, url string) (int, string) {
	t.Helper()
	g := NewWithT(t)
	request, err := http.NewRequestWithContext(t.Context(), method, url, nil)
	g.Expect(err).NotTo(HaveOccurred())
	response, err := (&http.Transport{}).RoundTrip(request)
	g.Expect(err).NotTo(HaveOccurred())
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	g.Expect(err).NotTo(HaveOccurred())
	return response.StatusCode, string(body)
}

func TestARealClientGetsItsAnswers(t *testing.T) {
	well := serve(t, &Server{Metrics: func() (string, error) { return "up 1\n", nil }, Health: func() error { return nil }})
	ill := serve(t, &Server{Metrics: func() (string, error) { return "", errors.New("no records") }, Health: func() error { return errors.New("stuck") }})
	for _, c := range []struct {
		method, url string
		status      int
		body        string
	}{
		{"GET", well + "/metrics?x=1", 200, "up 1\n"},
		{"HEAD", well + "/metrics", 200, ""},
		{"GET", well + "/healthz", 200, "ok\n"},
		{"GET", well + "/", 404, "use /metrics or /healthz\n"},
		{"POST", well + "/metrics", 405, "use GET\n"},
		{"GET", ill + "/metrics", 500, "no records\n"},
		{"GET", ill + "/healthz", 503, "stuck\n"},
	} {
		status, body := ask(t, c.method, "http://"+c.url)
		NewWithT(t).Expect([]any{status, body}).To(Equal([]any{c.status, c.body}), c.url)
	}
}

func TestIdleConnectionsDoNotShutOutAProbe(t *testing.T) {
	g := NewWithT(t)
	address := serve(t, &Server{Health: func() error { return nil }})
	var idle []net.Conn
	for range maxConnections {
		conn, err := net.Dial("tcp", address)
		g.Expect(err).NotTo(HaveOccurred())
		defer func() { _ = conn.Close() }()
		idle = append(idle, conn)
	}
	status, _ := ask(t, "GET", "http://"+address+"/healthz")
	g.Expect(status).To(Equal(200))
	g.Expect(io.ReadAll(idle[0])).To(BeEmpty(), "the oldest is closed unanswered")
}

func TestBadRequestsAreRefused(t *testing.T) {
	const line = "GET /metrics HTTP/1.1\r\nHost: node\r\n"
	g, address := NewWithT(t), serve(t, &Server{Metrics: func() (string, error) { return "up 1\n", nil }})
	send := func(request string) string {
		conn, err := net.Dial("tcp", address)
		g.Expect(err).NotTo(HaveOccurred())
		defer func() { _ = conn.Close() }()
		// The server may hang up before it has read everything.
		_, _ = io.WriteString(conn, request)
		_ = conn.(*net.TCPConn).CloseWrite()
		answer, _ := io.ReadAll(conn)
		return string(answer)
	}
	g.Expect(send(line + "\r\n")).To(HaveSuffix("up 1\n"))
	for _, request := range []string{"", "\x16\x03\x01", "GET /metrics\r\n\r\n", line, line + strings.Repeat("A: b\r\n", maxHeadBytes) + "\r\n"} {
		g.Expect(send(request)).To(Or(BeEmpty(), HavePrefix("HTTP/1.1 4")), "%.40q", request)
	}
}

func TestLabelsStayText(t *testing.T) {
	f := newFamily("m", "gauge", "Help.")
	f.add(1, "network", "b")
	f.add(2, "network", "b")
	f.add(0, "network", "a\"} 9\n\\\xff")
	NewWithT(t).Expect(render(f)).To(Equal("# HELP m Help.\n# TYPE m gauge\n" + `m{network="a\"} 9\n\\` + "\uFFFD\"} 0\n" + `m{network="b"} 3` + "\n"))
}
