package facts

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/atomicfile"
)

// ErrBusy is returned while another process writes the store.
var ErrBusy = errors.New("another ip-masq-kube is writing to this dataDir")

// Writer is the store's only writer. Each Set makes one kind of file just what
// it is given, and writes nothing that is so already. It is not for concurrent use.
type Writer struct {
	store Cluster
	lock  *os.File
	// written holds, by folder and name, the digest of each file. A folder that it lacks is unread.
	written map[string]map[string][sha256.Size]byte
	// unstamped is set from a change until the stamp tells of it.
	unstamped bool
}

// Writer takes the store until Close.
func (s Cluster) Writer() (*Writer, error) {
	for _, folder := range []string{podsFolder, namespacesFolder} {
		if err := os.MkdirAll(s.path(folder), 0o700); err != nil {
			return nil, err
		}
	}
	lock, err := os.OpenFile(s.path(lockFile), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = lock.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, ErrBusy
		}
		return nil, fmt.Errorf("locking %s: %w", lock.Name(), err)
	}
	// The last writer may have been killed between a change and its stamp.
	return &Writer{store: s, lock: lock, written: map[string]map[string][sha256.Size]byte{}, unstamped: true}, nil
}

// Close leaves the files as they are.
func (w *Writer) Close() { _ = w.lock.Close() }

// Lost reports whether the folder was removed under the writer, which must then be replaced.
func (w *Writer) Lost() bool {
	held, heldErr := w.lock.Stat()
	named, namedErr := os.Stat(w.lock.Name())
	return heldErr != nil || namedErr != nil || !os.SameFile(held, named)
}

// SetPods stores the labels of this node's pods, and forgets all others.
func (w *Writer) SetPods(pods map[PodID]Labels) error {
	// Not every runtime sends the UID.
	alsoByName := make(map[PodID]Labels, 2*len(pods))
	for id, labels := range pods {
		alsoByName[id] = labels
		alsoByName[PodID{Namespace: id.Namespace, Name: id.Name}] = labels
	}
	return w.setFolder(podsFolder, alsoByName)
}

// SetNamespaces stores the labels of namespaces, and forgets all others.
func (w *Writer) SetNamespaces(namespaces map[string]Labels) error {
	byID := make(map[PodID]Labels, len(namespaces))
	for name, labels := range namespaces {
		byID[PodID{Name: name}] = labels
	}
	return w.setFolder(namespacesFolder, byID)
}

// SetNode stores this node's labels.
func (w *Writer) SetNode(name string, labels Labels) error {
	return w.stamp(w.put(w.store.path(nodeFile), encodeLabels(PodID{Name: name}, labels), atomicfile.WriteSynced))
}

// SetRanges stores the ranges of all Nodes, or with nil forgets them.
func (w *Writer) SetRanges(r *Ranges) error {
	if r == nil {
		return w.stamp(w.remove(w.store.path(rangesFile)))
	}
	// Synced: after a power cut, pods start on them before the API server answers.
	return w.stamp(w.put(w.store.path(rangesFile), encodeRanges(*r), atomicfile.WriteSynced))
}

func (w *Writer) setFolder(folder string, objects map[PodID]Labels) error {
	before := w.written[folder]
	if before == nil {
		files, err := os.ReadDir(w.store.path(folder))
		if err != nil {
			return err
		}
		before = map[string][sha256.Size]byte{}
		for _, file := range files {
			before[file.Name()] = [sha256.Size]byte{}
		}
	}
	delete(w.written, folder) // after a failure it is read again
	after := make(map[string][sha256.Size]byte, len(objects))
	var failure error
	for id, labels := range objects {
		name, data := id.fileName(), encodeLabels(id, labels)
		if after[name] = sha256.Sum256(data); after[name] != before[name] && failure == nil {
			failure = w.put(w.store.path(folder, name), data, atomicfile.Write)
		}
	}
	for name := range before {
		if _, kept := after[name]; !kept {
			failure = errors.Join(failure, w.remove(w.store.path(folder, name)))
		}
	}
	if failure == nil {
		w.written[folder] = after
	}
	return w.stamp(failure)
}

func (w *Writer) put(path string, data []byte, write func(string, []byte) error) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := write(path, data); err != nil {
		return err
	}
	w.unstamped = true
	return nil
}

func (w *Writer) remove(path string) error {
	err := os.Remove(path)
	w.unstamped = w.unstamped || err == nil
	return ignoreMissing(err)
}

// stamp tells of the changes so far, also of those before a failure, which it passes on.
func (w *Writer) stamp(failure error) error {
	if !w.unstamped {
		return failure
	}
	err := w.put(w.store.StampPath(), []byte(rand.Text()+"\n"), atomicfile.Write)
	w.unstamped = err != nil
	return errors.Join(failure, err)
}
