// Package mirror follows some objects of the API server, and keeps little of each.
package mirror

import (
	"maps"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// Kind is some objects of the API, and what is kept of each.
type Kind[T any] struct {
	Name    string
	Example runtime.Object
	Source  cache.ListerWatcherWithContext
	Keep    func(metav1.Object) T
	Equal   func(a, b T) bool
}

// Mirror is a reflector's store. It holds only what its kind keeps of each
// object, and so passes over a change to anything else, such as a heartbeat.
type Mirror[T any] struct {
	Kind[T]
	// Changed, unless nil, is told of each change.
	Changed chan<- struct{}
	// written is set once a whole list is on disk. It is the flusher's alone.
	written bool

	mu sync.Mutex
	// objects is nil until the first list.
	objects map[cache.ObjectName]T
	dirty   bool
}

func (m *Mirror[T]) Add(object any) error { return m.Update(object) }

func (m *Mirror[T]) Update(object any) error {
	o := object.(metav1.Object)
	name, now := cache.MetaObjectToName(o), m.Keep(o)
	m.mu.Lock()
	defer m.mu.Unlock()
	if old, known := m.objects[name]; !known || !m.Equal(old, now) {
		m.objects[name] = now
		m.announce()
	}
	return nil
}

func (m *Mirror[T]) Delete(object any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, cache.MetaObjectToName(object.(metav1.Object)))
	m.announce()
	return nil
}

func (m *Mirror[T]) Replace(list []any, _ string) error {
	objects := make(map[cache.ObjectName]T, len(list))
	for _, object := range list {
		o := object.(metav1.Object)
		objects[cache.MetaObjectToName(o)] = m.Keep(o)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.objects = objects
	m.announce()
	return nil
}

func (m *Mirror[T]) Resync() error { return nil }

func (m *Mirror[T]) announce() {
	m.dirty = true
	select {
	case m.Changed <- struct{}{}:
	default:
	}
}

// Flush calls write if there is news. Before the first list it never does, so
// what an earlier run wrote stays while the API server is away.
func (m *Mirror[T]) Flush(write func([]T) error) error {
	m.mu.Lock()
	if m.objects == nil || m.written && !m.dirty {
		m.mu.Unlock()
		return nil
	}
	all := slices.Collect(maps.Values(m.objects))
	m.dirty = false
	m.mu.Unlock()

	err := write(all)
	m.written = err == nil
	return err
}

// Written reports whether the last Flush that had news succeeded.
func (m *Mirror[T]) Written() bool { return m.written }

// ForgetWritten has the next Flush write.
func (m *Mirror[T]) ForgetWritten() { m.written = false }

// Only is for a kind of one object. It returns the zero value if there is none, and false before the first list.
func (m *Mirror[T]) Only() (object T, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, kept := range m.objects {
		object = kept
	}
	return object, m.objects != nil
}
