package labels

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"ip-masq/integration/fakeapi"
	"ip-masq/pkg/internal/store/facts"
)

type set = facts.Labels

type world struct {
	*WithT
	t       *testing.T
	api     *fakeapi.Server
	dataDir string
	store   facts.Cluster
	ready   atomic.Bool
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	w := &world{WithT: NewWithT(t), t: t, dataDir: t.TempDir()}
	w.SetDefaultEventuallyTimeout(time.Minute)
	var err error
	w.api, err = fakeapi.Start()
	w.Expect(err).NotTo(HaveOccurred())
	t.Cleanup(w.api.Stop)
	w.store = facts.Store{Dir: w.dataDir}.Cluster()
	w.api.Put(node("here", 1, set{"zone": "a"}), namespace("shop", set{"team": "sales"}), pod("web-0", "uid-1", "here", set{"app": "web"}))
	return w
}

// run returns what stops it.
func (w *world) run() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	w.ready.Store(false)
	go func() {
		log := slog.New(slog.DiscardHandler)
		done <- Run(ctx, Options{Config: &rest.Config{Host: w.api.URL()}, NodeName: "here", DataDir: w.dataDir, Log: log, Ready: w.ready.Store})
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		w.Expect(<-done).To(Succeed())
	})
	w.t.Cleanup(stop)
	return stop
}

func (w *world) runUntilReady() (stop func()) {
	stop = w.run()
	w.Eventually(w.ready.Load).Should(BeTrue())
	return stop
}

func (w *world) pod(name, uid string) func() (set, error) {
	return func() (set, error) { return w.store.Pod(facts.PodID{UID: uid, Namespace: "shop", Name: name}) }
}

func (w *world) shop() (set, error) { return w.store.Namespace("shop") }

func pod(name, uid, node string, labels set) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(uid), Labels: labels}, Spec: v1.PodSpec{NodeName: node}}
}

func namespace(name string, labels set) *v1.Namespace {
	return &v1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}
}

func node(name string, number int, labels set) *v1.Node {
	return &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels},
		Spec:       v1.NodeSpec{PodCIDRs: []string{fmt.Sprintf("10.244.%d.0/24", number), fmt.Sprintf("fd00:%d::/64", number)}},
		Status: v1.NodeStatus{Addresses: []v1.NodeAddress{
			{Type: v1.NodeInternalIP, Address: fmt.Sprintf("192.0.2.%d", number)},
			{Type: v1.NodeInternalIP, Address: fmt.Sprintf("2001:db8::%d", number)},
			{Type: v1.NodeInternalIP, Address: "no address"},
			{Type: v1.NodeExternalIP, Address: "203.0.113.1"},
			{Type: v1.NodeHostName, Address: name},
		}},
	}
}

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func TestLabelsAreStoredAndFollowed(t *testing.T) {
	w := newWorld(t)
	w.api.Put(pod("far", "uid-2", "there", set{"app": "far"}), pod("bare", "uid-3", "here", nil), node("there", 2, set{"zone": "b"}))
	w.runUntilReady()
	w.Expect(w.pod("web-0", "uid-1")()).To(Equal(set{"app": "web"}))
	w.Expect(w.pod("bare", "uid-3")()).To(Equal(set{}))
	w.Expect(w.pod("far", "uid-2")()).To(BeNil())
	w.Expect(w.shop()).To(Equal(set{"team": "sales"}))
	w.Expect(w.store.Node()).To(Equal(set{"zone": "a"}))

	w.api.Put(pod("web-0", "uid-1", "here", set{"app": "pay"}), namespace("shop", set{"team": "billing"}), node("here", 1, set{"zone": "c"}))
	w.Eventually(w.pod("web-0", "uid-1")).Should(Equal(set{"app": "pay"}))
	w.Eventually(w.shop).Should(Equal(set{"team": "billing"}))
	w.Eventually(w.store.Node).Should(Equal(set{"zone": "c"}))

	w.api.Delete(pod("web-0", "", "", nil))
	w.api.Put(pod("web-0", "uid-4", "here", set{"app": "new"}))
	w.Eventually(w.pod("web-0", "uid-4")).Should(Equal(set{"app": "new"}))
	w.Eventually(w.pod("web-0", "uid-1")).Should(BeNil())
	w.api.Delete(namespace("shop", nil))
	w.Eventually(w.shop).Should(BeNil())
}

func TestAStaticPodIsKnownByItsMirrorWhichSpeaksForNoOtherPod(t *testing.T) {
	w := newWorld(t)
	mirror, claimant := pod("etcd-here", "uid-2", "here", set{"tier": "control"}), pod("other", "uid-3", "here", set{"app": "other"})
	mirror.Annotations = set{v1.MirrorPodAnnotationKey: "0123abcd"}
	claimant.Annotations = set{v1.MirrorPodAnnotationKey: "uid-1"}
	w.api.Put(mirror, claimant)
	w.runUntilReady()
	w.Expect(w.pod("etcd-here", "0123abcd")()).To(Equal(set{"tier": "control"}))
	w.Expect(w.pod("web-0", "uid-1")()).To(Equal(set{"app": "web"}))
}

func TestAllNodesAreWatchedOnlyWhileWanted(t *testing.T) {
	w := newWorld(t)
	watching := func() int { return w.api.Watching("nodes", "") }
	w.runUntilReady()
	w.Expect(watching()).To(BeZero())
	w.Expect(w.store.Ranges()).To(BeNil())

	w.Expect(w.store.WantRanges()).To(Succeed())
	w.Eventually(w.store.Ranges).Should(And(Not(BeNil()),
		HaveField("Pods", prefixes("10.244.1.0/24", "fd00:1::/64")), HaveField("Nodes", prefixes("192.0.2.1/32", "2001:db8::1/128"))))
	w.api.Put(node("there", 2, nil))
	w.Eventually(w.store.Ranges).Should(HaveField("Pods", prefixes("10.244.1.0/24", "10.244.2.0/24", "fd00:1::/64", "fd00:2::/64")))
	w.api.Delete(node("there", 2, nil))
	w.Eventually(w.store.Ranges).Should(HaveField("Pods", HaveLen(2)))

	w.Expect(w.store.ReleaseRanges(0)).To(Succeed())
	w.Eventually(watching).Should(BeZero())
	w.Eventually(w.store.Ranges).Should(BeNil())
}

func TestSelectedNodesAreWatchedOnlyWhileWanted(t *testing.T) {
	const selector = "egress=,zone notin (b)"
	w := newWorld(t)
	selection := func() (*facts.Selection, error) { return w.store.Selection(selector) }
	selected := func(name, address string, cordoned bool) facts.SelectedNode {
		return facts.SelectedNode{Name: name, Address: netip.MustParseAddr(address), Cordoned: cordoned}
	}
	w.Expect(w.store.WantSelections([]string{selector, "{}"})).To(Succeed())
	w.runUntilReady()
	w.Expect(selection()).To(HaveField("Nodes", BeEmpty()))
	w.Expect(w.store.Selection("{}")).To(HaveField("Nodes", ConsistOf(selected("here", "192.0.2.1", false))))

	cordoned, addressless := node("a", 3, set{"egress": ""}), node("new", 5, set{"egress": ""})
	cordoned.Spec.Unschedulable, addressless.Status.Addresses = true, addressless.Status.Addresses[1:]
	w.api.Put(addressless, node("other", 4, set{"egress": "", "zone": "b"}), node("b", 2, set{"egress": ""}), cordoned)
	w.Eventually(selection).Should(HaveField("Nodes", []facts.SelectedNode{selected("a", "192.0.2.3", true), selected("b", "192.0.2.2", false)}))
	w.api.Put(node("b", 2, nil))
	w.Eventually(selection).Should(HaveField("Count", 1))

	w.Expect(w.store.ReleaseSelections([]string{"{}"}, 0)).To(Succeed())
	w.Eventually(w.api.Watching).WithArguments("nodes", selector).Should(BeZero())
	w.Eventually(selection).Should(BeNil())
	w.Expect(w.store.Selection("{}")).NotTo(BeNil())
}

func TestReadyWaitsForEveryPageOfNodes(t *testing.T) {
	w := newWorld(t)
	for i := 2; i <= 250; i++ {
		w.api.Put(node(fmt.Sprint("node-", i), i, nil))
	}
	w.Expect(w.store.WantRanges()).To(Succeed())
	w.runUntilReady()
	w.Expect(w.store.Ranges()).To(HaveField("Nodes", HaveLen(500)))
}

func TestWhatDoesNotMatterIsNotWritten(t *testing.T) {
	w := newWorld(t)
	w.Expect(w.store.WantRanges()).To(Succeed())
	w.runUntilReady()
	stamp := w.store.Stamp()
	beating, running := node("here", 1, set{"zone": "a"}), pod("web-0", "uid-1", "here", set{"app": "web"})
	beating.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, LastHeartbeatTime: metav1.Now()}}
	running.Status.Phase = v1.PodRunning
	w.api.Put(beating, running)
	w.Eventually(w.api.Sent).Should(Equal(3))
	w.Consistently(w.store.Stamp, 3*poll).Should(Equal(stamp))

	w.api.Put(node("here", 2, set{"zone": "a"}))
	w.Eventually(w.store.Stamp).ShouldNot(Equal(stamp))
}

func TestTheStoreOutlastsTheAPIServerAndCatchesUp(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart=", restart), func(t *testing.T) {
			w := newWorld(t)
			w.Expect(w.store.WantRanges()).To(Succeed())
			stop := w.runUntilReady()
			w.api.Stop()
			if restart {
				stop()
				w.run()
			}
			w.api.Delete(pod("web-0", "", "", nil))
			w.api.Put(namespace("shop", set{"team": "billing"}), node("there", 2, nil))
			w.api.Compact()
			w.Consistently(w.pod("web-0", "uid-1"), time.Second).Should(Equal(set{"app": "web"}))
			w.Expect(w.store.Ranges()).To(HaveField("Pods", HaveLen(2)))
			w.Expect(w.ready.Load()).To(Equal(!restart))

			w.Expect(w.api.Resume()).To(Succeed())
			w.Eventually(w.pod("web-0", "uid-1")).Should(BeNil())
			w.Eventually(w.shop).Should(Equal(set{"team": "billing"}))
			w.Eventually(w.store.Ranges).Should(HaveField("Pods", HaveLen(4)))
		})
	}
}

func TestARemovedStoreIsWrittenAgain(t *testing.T) {
	w := newWorld(t)
	w.runUntilReady()
	w.Expect(os.Rename(w.store.Dir, filepath.Join(w.dataDir, "gone"))).To(Succeed())
	w.Eventually(w.pod("web-0", "uid-1")).Should(Equal(set{"app": "web"}))
	w.Eventually(w.store.Node).Should(Equal(set{"zone": "a"}))
	w.Expect(w.store.HasWriter()).To(BeTrue())
}

func TestASecondCopyWaitsItsTurn(t *testing.T) {
	w := newWorld(t)
	first, err := w.store.Writer()
	w.Expect(err).NotTo(HaveOccurred())
	w.run()
	w.Consistently(w.store.Stamp, 3*poll).Should(BeEmpty())
	first.Close()
	w.Eventually(w.ready.Load).Should(BeTrue())
}
