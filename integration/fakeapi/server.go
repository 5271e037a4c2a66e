// Package fakeapi is an API server that can only list and watch pods,
// namespaces and Nodes. It stands in for a cluster too large to start, and for outages on demand.
package fakeapi

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// Object is a pod, a namespace or a Node. The server keeps it, so it must not be changed afterwards.
type Object interface {
	metav1.Object
	runtime.Object
}

// Server listens on loopback.
type Server struct {
	address string
	http    *http.Server

	mu      sync.Mutex
	objects map[key]Object
	// An event's resource version is its index plus one.
	events []watch.Event
	// compacted is the oldest version from which a watch can start.
	compacted int
	// news is closed and replaced with each event.
	news     chan struct{}
	watching map[string]int
	sent     int
}

type key struct{ resource, namespace, name string }

func keyOf(o Object) key {
	resource := "nodes"
	switch o.(type) {
	case *v1.Pod:
		resource = "pods"
	case *v1.Namespace:
		resource = "namespaces"
	}
	return key{resource, o.GetNamespace(), o.GetName()}
}

// Start returns a server that answers.
func Start() (*Server, error) {
	s := &Server{address: "127.0.0.1:0", objects: map[key]Object{}, news: make(chan struct{}), watching: map[string]int{}}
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
		event := watch.Event{Type: watch.Added, Object: o}
		if s.objects[keyOf(o)] != nil {
			event.Type = watch.Modified
		}
		s.objects[keyOf(o)] = o
		s.record(event)
	}
}

// Delete removes the object of o's name.
func (s *Server) Delete(o Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record(watch.Event{Type: watch.Deleted, Object: s.objects[keyOf(o)].DeepCopyObject()})
	delete(s.objects, keyOf(o))
}

func (s *Server) record(event watch.Event) {
	s.events = append(s.events, event)
	event.Object.(Object).SetResourceVersion(strconv.Itoa(len(s.events)))
	close(s.news)
	s.news = make(chan struct{})
}

// Compact forgets the past, so that a client that missed any of it must list again.
func (s *Server) Compact() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.compacted = len(s.events)
}

// Watching returns the number of open watches of a resource with that field selector.
func (s *Server) Watching(resource, fieldSelector string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.watching[resource+"?"+fieldSelector]
}

// Sent returns the number of events that watches have been sent.
func (s *Server) Sent() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sent
}
