package facts

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	podsFolder, namespacesFolder = "pods", "namespaces"
	nodeFile, rangesFile         = "node.json", "ranges.json"
	stampFile, lockFile          = "changed", "lock"
	wishFile, expectedFile       = "ranges-wanted", "expected"
	// startTime is how long after the agent ip-masq-kube may take to start.
	startTime = 15 * time.Second
)

// Labels are those of one object. Nil means that the object is not known.
type Labels = map[string]string

// PodID names a pod as CNI_ARGS does. The UID tells apart the pods of a
// StatefulSet. The names count too, since a mirror pod may claim any UID.
// With no UID it names the pod that has this name now.
type PodID struct {
	UID       string `json:"uid,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
}

// fileName is a digest: names may be longer than a file's, and are not ours to trust.
func (id PodID) fileName() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q%q%q", id.UID, id.Namespace, id.Name))
	return hex.EncodeToString(sum[:16]) + ".json"
}

// Cluster is what the node knows of its Kubernetes cluster: a folder that ip-masq-kube writes.
// A pod or a namespace has a file of its own, so an ADD reads nothing that grows
// with their number. The readers return nil and no error for what is not there.
type Cluster struct{ Dir string }

// Cluster touches nothing.
func (s Store) Cluster() Cluster { return Cluster{filepath.Join(s.Dir, "cluster")} }

// Remove deletes all that is known of the cluster.
func (s Cluster) Remove() error { return os.RemoveAll(s.Dir) }

func (s Cluster) path(name ...string) string { return filepath.Join(s.Dir, filepath.Join(name...)) }

// Pod returns a pod's labels.
func (s Cluster) Pod(id PodID) (Labels, error) { return readLabels(s.path(podsFolder, id.fileName())) }

// Namespace returns a namespace's labels.
func (s Cluster) Namespace(name string) (Labels, error) {
	return readLabels(s.path(namespacesFolder, PodID{Name: name}.fileName()))
}

// Node returns this node's labels.
func (s Cluster) Node() (Labels, error) { return readLabels(s.path(nodeFile)) }

// NodeName returns "" unless this node's labels are known.
func (s Cluster) NodeName() string {
	var file labelsFile
	_, _ = readJSON(s.path(nodeFile), &file, &file.Version) // Node tells of a bad file
	return file.Name
}

// Ranges returns those of all Nodes.
func (s Cluster) Ranges() (*Ranges, error) { return readRanges(s.RangesPath()) }

// HasRanges reports whether they are there to be read.
func (s Cluster) HasRanges() bool { return s.has(rangesFile) }

// RangesVersion returns a text that differs after each change of the ranges; "" while there are none. It reads nothing.
func (s Cluster) RangesVersion() string {
	var stat unix.Stat_t
	if unix.Stat(s.RangesPath(), &stat) != nil {
		return ""
	}
	return fmt.Sprintf("%d-%d-%d", stat.Ino, stat.Size, stat.Mtim.Nano())
}

// RangesPath names the file of the ranges, which is replaced when they change.
func (s Cluster) RangesPath() string { return s.path(rangesFile) }

// StampPath names the file that is replaced after each change.
func (s Cluster) StampPath() string { return s.path(stampFile) }

// Stamp returns a text that differs after each change; "" before the first.
func (s Cluster) Stamp() string {
	stamp, _ := os.ReadFile(s.StampPath())
	return string(stamp)
}

// HasWriter reports whether ip-masq-kube is running.
func (s Cluster) HasWriter() bool {
	lock, err := os.Open(s.path(lockFile))
	if err != nil {
		return false
	}
	defer func() { _ = lock.Close() }()
	return errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// ExpectKube says that ip-masq-kube is about to start.
func (s Cluster) ExpectKube() error { return s.touch(expectedFile) }

// HasKube reports whether ip-masq-kube has ever run on this node, or is expected.
func (s Cluster) HasKube() bool { return s.has(lockFile) || s.has(expectedFile) }

// NewsMayCome reports whether ip-masq-kube is running, or about to start.
func (s Cluster) NewsMayCome() bool {
	info, err := os.Stat(s.path(expectedFile))
	return err == nil && time.Since(info.ModTime()).Abs() < startTime || s.HasWriter()
}

// WantRanges asks ip-masq-kube to watch all Nodes.
func (s Cluster) WantRanges() error {
	if s.RangesWanted() {
		return nil
	}
	return s.touch(wishFile)
}

// RangesWanted reports whether the cluster's ranges can matter on this node.
func (s Cluster) RangesWanted() bool { return s.has(wishFile) }

func (s Cluster) has(name string) bool {
	_, err := os.Stat(s.path(name))
	return err == nil
}

func (s Cluster) touch(name string) error {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return err
	}
	return os.WriteFile(s.path(name), nil, 0o600)
}

// ReleaseRanges takes back a WantRanges that is older than age. A newer one may
// be that of an ADD which is still waiting.
func (s Cluster) ReleaseRanges(age time.Duration) error {
	return removeIfOlder(s.path(wishFile), age)
}

func removeIfOlder(path string, age time.Duration) error {
	info, err := os.Stat(path)
	if err == nil && time.Since(info.ModTime()).Abs() >= age {
		err = os.Remove(path)
	}
	return ignoreMissing(err)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
