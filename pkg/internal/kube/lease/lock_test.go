package lease

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/holding"
)

// These run the real elector on a made-up clock, so the limits in them hold on any machine.

const selector = "egress"

// world is an API server with one Lease, and a link with some nodes.
type world struct {
	*WithT
	coordinationv1.LeaseInterface
	t      *testing.T
	store  facts.Cluster
	writer *facts.Writer

	mu      sync.Mutex
	lease   *v1.Lease
	version int
	down    bool
	nodes   []*node
	// takers lists each node that has taken the address, in order.
	takers []string
}

type node struct {
	w                          *world
	name                       string
	holds, cordoned, unwatched bool
	unselected                 bool
	unfit, unable              string
	stop                       context.CancelFunc
}

func (w *world) Leases(string) coordinationv1.LeaseInterface { return w }

func (w *world) call(act func() error) (*v1.Lease, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.down {
		return nil, errors.New("connection refused")
	}
	err := act()
	return w.lease.DeepCopy(), err
}

func (w *world) Get(context.Context, string, metav1.GetOptions) (*v1.Lease, error) {
	return w.call(func() error {
		if w.lease == nil {
			return apierrors.NewNotFound(v1.Resource("leases"), "")
		}
		return nil
	})
}

func (w *world) Create(ctx context.Context, l *v1.Lease, _ metav1.CreateOptions) (*v1.Lease, error) {
	return w.Update(ctx, l, metav1.UpdateOptions{})
}

func (w *world) Update(_ context.Context, l *v1.Lease, _ metav1.UpdateOptions) (*v1.Lease, error) {
	return w.call(func() error {
		if w.lease == nil && l.ResourceVersion != "" || w.lease != nil && w.lease.ResourceVersion != l.ResourceVersion {
			return errors.New("conflict")
		}
		w.lease, w.version = l.DeepCopy(), w.version+1
		w.lease.ResourceVersion = fmt.Sprint(w.version)
		return nil
	})
}

func (n *node) Posts() ([]holding.Post, error) {
	n.w.mu.Lock()
	defer n.w.mu.Unlock()
	if n.unwatched {
		return nil, errors.New("no socket")
	}
	return []holding.Post{{Address: netip.MustParseAddr("192.0.2.100"), Selector: selector, Holds: n.holds, Unfit: n.unfit, Unable: n.unable}}, nil
}

func (n *node) Answered(netip.Addr) (bool, error) {
	if len(n.w.holders()) == 0 {
		time.Sleep(600 * time.Millisecond)
	}
	return len(n.w.holders()) > 0, nil
}

// Hold has no announcement, so a former holder must learn from the Lease.
func (n *node) Hold(netip.Addr, time.Time) error {
	n.w.change(func() {
		if !n.holds {
			n.holds, n.w.takers = true, append(n.w.takers, n.name)
		}
	})
	return nil
}

func (n *node) Leave(netip.Addr) error {
	n.w.change(func() { n.holds = false })
	return nil
}

func (n *node) start() {
	ctx, stop := context.WithCancel(n.w.t.Context())
	n.stop = stop
	go (&Elections{Leases: n.w, NodeName: n.name, Cluster: n.w.store, Holder: n}).Run(ctx)
}

func (n *node) die() {
	n.stop()
	n.w.change(func() { n.holds = false })
}

func (w *world) change(edit func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	edit()
	var selected []facts.SelectedNode
	for _, n := range w.nodes {
		if !n.unselected {
			selected = append(selected, facts.SelectedNode{Name: n.name, Address: netip.MustParseAddr("192.0.2.1"), Cordoned: n.cordoned})
		}
	}
	w.Expect(w.writer.SetSelection(selector, selected)).To(Succeed())
}

func (w *world) holders() (names []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, n := range w.nodes {
		if n.holds {
			names = append(names, n.name)
		}
	}
	return names
}

// expectTakers checks who has taken the address within a limit, and that it then stays with the last.
func (w *world) expectTakers(limit time.Duration, names ...string) {
	w.t.Helper()
	for _, pause := range []time.Duration{limit, 20 * time.Second} {
		time.Sleep(pause)
		w.change(func() { w.Expect(w.takers).To(Equal(names)) })
	}
	w.Expect(w.holders()).To(Equal(names[len(names)-1:]))
}

func TestElection(t *testing.T) {
	// It would log each refusal.
	klog.SetLogger(klog.Logger{})
	const handOver, replacement = 3 * time.Second, 10 * time.Second
	for name, play := range map[string]func(w *world, a, b, c *node){
		"a dead holder is replaced, by an uncordoned Node first": func(w *world, a, b, _ *node) {
			w.change(func() { b.cordoned = true })
			a.die()
			w.expectTakers(replacement, "a", "c")
		},
		"a cordoned Node is better than an unfit one": func(w *world, a, b, c *node) {
			w.change(func() { b.unfit, c.cordoned = "check", true })
			a.die()
			w.expectTakers(replacement, "a", "c")
		},
		"an unfit Node is better than none": func(w *world, a, b, c *node) {
			w.change(func() { b.unfit, c.unable = "check", "no link" })
			a.die()
			w.expectTakers(replacement, "a", "b")
		},
		"a cordoned holder hands over": func(w *world, a, b, _ *node) {
			w.change(func() { a.cordoned, b.cordoned = true, true })
			w.expectTakers(handOver, "a", "c")
		},
		"a deselected holder hands over, even to a cordoned Node": func(w *world, a, b, c *node) {
			w.change(func() { a.unselected, b.cordoned, c.unselected = true, true, true })
			w.expectTakers(handOver, "a", "b")
		},
		"an unfit holder hands over": func(w *world, a, b, _ *node) {
			w.change(func() { a.unfit, b.unfit = "check", "check" })
			w.expectTakers(handOver, "a", "c")
		},
		"a holder stays while no other is better": func(w *world, a, b, c *node) {
			w.change(func() { a.cordoned, b.cordoned, c.unfit = true, true, "check" })
			w.expectTakers(0, "a")
			w.change(func() { a.unfit, b.unfit = "check", "check" })
			w.expectTakers(0, "a")
			w.change(func() { a.unfit, a.unselected = "", true })
			w.expectTakers(0, "a")
			w.change(func() { a.unselected = false })
			w.expectTakers(0, "a")
			w.change(func() { w.Expect(w.lease.Spec.HolderIdentity).To(HaveValue(Equal("a"))) })
		},
		"nobody holds it when no Node is selected": func(w *world, a, b, c *node) {
			w.change(func() { a.unselected, b.unselected, c.unselected = true, true, true })
			time.Sleep(handOver)
			w.Expect(w.holders()).To(BeEmpty())
		},
		"the holder outlasts the API server": func(w *world, a, _, _ *node) {
			w.change(func() { w.down = true })
			time.Sleep(time.Minute)
			a.stop() // so that the standbys are first
			w.change(func() { w.down = false })
			w.expectTakers(replacement, "a")
		},
		"the holder outlasts its watcher, and the Lease's deletion": func(w *world, a, _, _ *node) {
			w.change(func() { a.unwatched = true })
			w.expectTakers(0, "a")
			w.change(func() { w.lease = nil })
			w.expectTakers(0, "a")
			w.change(func() { a.unwatched = false })
			w.expectTakers(0, "a")
			w.change(func() { w.Expect(w.lease.Spec.HolderIdentity).To(HaveValue(Equal("a"))) })
		},
		"a deselected holder whose pod is away is replaced, and lets go on its return": func(w *world, a, b, _ *node) {
			a.stop()
			w.change(func() { a.unselected, b.unselected = true, true })
			time.Sleep(replacement)
			w.Expect(w.holders()).To(Equal([]string{"a", "c"}))
			a.start()
			w.expectTakers(0, "a", "c")
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := &world{WithT: NewWithT(t), t: t, store: facts.Store{Dir: t.TempDir()}.Cluster()}
				var err error
				w.writer, err = w.store.Writer()
				w.Expect(err).NotTo(HaveOccurred())
				t.Cleanup(func() {
					time.Sleep(time.Minute) // for the electors to end
					w.writer.Close()
				})
				a, b, c := &node{w: w, name: "a"}, &node{w: w, name: "b"}, &node{w: w, name: "c"}
				w.change(func() { w.nodes = []*node{a, b, c} })
				for _, n := range w.nodes {
					n.start()
					time.Sleep(3 * time.Second)
				}
				w.Expect(w.holders()).To(Equal([]string{"a"}))
				play(w, a, b, c)
			})
		})
	}
}
