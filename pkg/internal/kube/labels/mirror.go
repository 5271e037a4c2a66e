package labels

import (
	"maps"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

// mirror is a reflector's store. It holds only what its kind keeps of each
// object, and so passes over a change to anything else, such as a heartbeat.
type mirror[T any] struct {
	kind[T]
	changed chan<- struct{}
	// written is set once a whole list is on disk. It is the flusher's alone.
	written bool

	mu sync.Mutex
	// objects is nil until the first list.
	objects map[cache.ObjectName]T
	dirty   bool
}

func (m *mirror[T]) Add(object any) error { return m.Update(object) }

func (m *mirror[T]) Update(object any) error {
	o := object.(metav1.Object)
	name, now := cache.MetaObjectToName(o), m.keep(o)
	m.mu.Lock()
	defer m.mu.Unlock()
	if old, known := m.objects[name]; !known || !m.equal(old, now) {
		m.objects[name] = now
		m.announce()
	}
	return nil
}

func (m *mirror[T]) Delete(object any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, cache.MetaObjectToName(object.(metav1.Object)))
	m.announce()
	return nil
}

func (m *mirror[T]) Replace(list []any, _ string) error {
	objects := make(map[cache.ObjectName]T, len(list))
	for _, object := range list {
		o := object.(metav1.Object)
		objects[cache.MetaObjectToName(o)] = m.keep(o)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.objects = objects
	m.announce()
	return nil
}

func (m *mirror[T]) Resync() error { return nil }

func (m *mirror[T]) announce() {
	m.dirty = true
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// flush calls write if there is news. Before the first list it never does, so
// what an earlier run wrote stays while the API server is away.
func (m *mirror[T]) flush(write func([]T) error) error {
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

func (m *mirror[T]) forgetWritten() { m.written = false }
