package metrics

import (
	"context"
	"io"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	maxConnections = 64
	maxHeadBytes   = 16 << 10
	ioTimeout      = 10 * time.Second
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
	server := http.Server{
		Handler: http.HandlerFunc(s.answer), ConnState: keepNewest(),
		ReadTimeout: ioTimeout, MaxHeaderBytes: maxHeadBytes,
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	// It retries what fails for a while, such as running out of descriptors.
	_ = server.Serve(listener)
}

// keepNewest has each new connection end the oldest, so that idle ones can
// neither use up our descriptors nor shut out a probe.
func keepNewest() func(net.Conn, http.ConnState) {
	var recent [maxConnections]net.Conn
	oldest := 0
	return func(conn net.Conn, state http.ConnState) {
		if state != http.StateNew { // only the accepting goroutine goes on
			return
		}
		if recent[oldest] != nil {
			_ = recent[oldest].Close()
		}
		recent[oldest] = conn
		oldest = (oldest + 1) % maxConnections
	}
}

// answer has nobody to report a broken connection to, and so drops those errors.
func (s *Server) answer(w http.ResponseWriter, r *http.Request) {
	status, body := s.route(r.Method, r.URL.Path)
	// The clock starts only now, since a scrape of a full conntrack table is slow.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(ioTimeout))
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	w.Header().Set("Allow", "GET, HEAD")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body)
}

func (s *Server) route(method, path string) (status int, body string) {
	switch {
	case method != http.MethodGet && method != http.MethodHead:
		return http.StatusMethodNotAllowed, "use GET\n"
	case path == "/healthz":
		if err := s.Health(); err != nil {
			return http.StatusServiceUnavailable, err.Error() + "\n"
		}
		return http.StatusOK, "ok\n"
	case path == "/metrics":
		text, err, _ := s.scrapes.Do(path, func() (any, error) { return s.Metrics() })
		if err != nil {
			return http.StatusInternalServerError, err.Error() + "\n"
		}
		return http.StatusOK, text.(string)
	}
	return http.StatusNotFound, "use /metrics or /healthz\n"
}
