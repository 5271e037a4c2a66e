// Package fakeapi is an API server that can do only what ip-masq-kube asks.
// It stands in for a cluster too large to start, and for outages on demand.
package fakeapi

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// Object is one of the API's. The server keeps it, so it must not be changed afterwards.
type Object interface {
	metav1.Object
	runtime.Object
}

// Server has no authentication.
type Server struct {
	address string
	http    *http.Server

	mu      sync.Mutex
	objects map[key]Object
	// An event's resource version is its index plus one.
	events []change
	// compacted is the oldest version from which a watch can start.
	compacted int
	// news is closed and replaced with each event.
	news     chan struct{}
	watching map[string]int
	sent     int

	definesRows bool
	rowWrites   int
}

// change has no before for a new object, and no after for one that is deleted.
type change struct{ before, after Object }

type key struct{ resource, namespace, name string }

func keyOf(o Object) key {
	resource := "nodes"
	switch o.(type) {
	case *v1.Pod:
		resource = "pods"
	case *v1.Namespace:
		resource = "namespaces"
	case *v1.ConfigMap:
		resource = "configmaps"
	case *v1.Event:
		resource = "events"
	case *coordinationv1.Lease:
		resource = "leases"
	case *unstructured.Unstructured:
		resource = rows
	}
	return key{resource, o.GetNamespace(), o.GetName()}
}

// Start returns a server that answers on loopback.
func Start() (*Server, error) { return StartOn("127.0.0.1") }

// StartOn is Start for an address in a test's own network namespace.
func StartOn(address string) (*Server, error) {
	s := &Server{address: address + ":0", objects: map[key]Object{}, news: make(chan struct{}), watching: map[string]int{}}
	return s, s.Resume()
}

// URL is the server's address.
func (s *Server) URL() string { return "http://" + s.address }

// Kubeconfig returns a file's text that leads to the server.
func (s *Server) Kubeconfig() string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "fake",
"clusters": [{"name": "fake", "cluster": {"server": %q}}], "contexts": [{"name": "fake", "context": {"cluster": "fake"}}]}`, s.URL())
}

// Stop ends all connections and refuses new ones.
func (s *Server) Stop() { _ = s.http.Close() }

// Resume listens again, at the same address.
func (s *Server) Resume() error {
	listener, err := net.Listen("tcp", s.address)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/v1/{resource}", s.serve)
	mux.HandleFunc("GET /api/v1/namespaces/{namespace}/{resource}", s.serve)
	mux.HandleFunc("GET /apis/"+rowGroup+"/{resource}", s.serve)
	s.routeWrites(mux)
	server := &http.Server{Handler: mux}
	s.address, s.http = listener.Addr().String(), server
	go func() { _ = server.Serve(listener) }()
	return nil
}

// Put creates or replaces objects.
func (s *Server) Put(objects ...Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, o := range objects {
		s.put(o)
	}
}

func (s *Server) put(o Object) {
	s.record(change{s.objects[keyOf(o)], o}, o)
	s.objects[keyOf(o)] = o
}

// Delete removes the object of o's name.
func (s *Server) Delete(o Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.objects[keyOf(o)].DeepCopyObject().(Object)
	s.record(change{before: last}, last)
	delete(s.objects, keyOf(o))
}

func (s *Server) record(c change, stamped Object) {
	s.events = append(s.events, c)
	stamped.SetResourceVersion(strconv.Itoa(len(s.events)))
	close(s.news)
	s.news = make(chan struct{})
}

// Compact forgets the past, so that a client that missed any of it must list again.
func (s *Server) Compact() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.compacted = len(s.events)
}

// Watching returns the number of open watches of a resource with that field or label selector.
func (s *Server) Watching(resource, selector string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.watching[resource+"?"+selector]
}

// Sent returns the number of events that watches have been sent.
func (s *Server) Sent() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sent
}
