// Package labels follows the API server and keeps the node's store/facts up
// to date: the labels of this node, its pods and all namespaces, the Nodes
// that gateways select, and the ranges of all Nodes while they can matter.
package labels

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"ip-masq/pkg/internal/kube/mirror"
	"ip-masq/pkg/internal/store/facts"
)

// poll is how often it looks whether the ranges are wanted, and tries a failed write again.
const poll = 200 * time.Millisecond

// Options says what to follow, and where to write.
type Options struct {
	Config   *rest.Config
	NodeName string
	// DataDir is the plugin's dataDir, as this process sees it.
	DataDir string
	Log     *slog.Logger
	// Ready, if set, is told each time that the answer changes whether this run
	// has written all that the policy may need. It must not block.
	Ready func(bool)
	// NodeUID, if set, is told this Node's, or "" when it is deleted. It must not block.
	NodeUID func(string)
}

// Run returns nil when ctx ends, and an error only for bad Options. It outlasts
// the API server's absence and a disk that refuses, and leaves the files in place.
func Run(ctx context.Context, o Options) error {
	if o.Config == nil || o.NodeName == "" || o.DataDir == "" || o.Log == nil {
		return errors.New("following labels needs a client's configuration, the node's name, dataDir and a logger")
	}
	config := rest.CopyConfig(o.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	// A time-out would cut each watch short, and the usual 5 requests a second would slow the pages of a list.
	config.Timeout, config.QPS, config.Burst = 0, 50, 50
	client, err := corev1.NewForConfig(config)
	if err != nil {
		return fmt.Errorf("making a client for the API server: %w", err)
	}
	f := &follower{Options: o, store: facts.Store{Dir: o.DataDir}.Cluster(), client: client, changed: make(chan struct{}, 1), selections: map[string]selection{}}
	f.run(logr.NewContextWithSlogLogger(ctx, o.Log))
	return nil
}

type follower struct {
	Options
	store   facts.Cluster
	client  corev1.CoreV1Interface
	changed chan struct{}
	watches sync.WaitGroup

	pods, namespaces, node *mirror.Mirror[labelled]
	// nodes is nil while the ranges are not wanted.
	nodes     *mirror.Mirror[facts.Ranges]
	stopNodes context.CancelFunc
	// selections is by selector.
	selections map[string]selection

	writer    *facts.Writer
	ready     bool
	lastFault string
}

func (f *follower) run(ctx context.Context) {
	f.pods = start(ctx, f, podsOf(f.client, f.NodeName))
	f.namespaces = start(ctx, f, namespaces(f.client))
	f.node = start(ctx, f, oneNode(f.client, f.NodeName))
	tick := time.NewTicker(poll)
	defer tick.Stop()
	for ticked := true; ctx.Err() == nil; {
		f.followNodes(ctx, f.store.RangesWanted())
		f.report(errors.Join(f.followSelectors(ctx), f.write(ticked)))
		select {
		case <-ctx.Done():
		case <-f.changed:
			ticked = false
		case <-tick.C:
			ticked = true
		}
	}
	f.watches.Wait()
	if f.writer != nil {
		f.writer.Close()
	}
}

func start[T any](ctx context.Context, f *follower, k mirror.Kind[T]) *mirror.Mirror[T] {
	m := &mirror.Mirror[T]{Kind: k, Changed: f.changed}
	f.watches.Go(func() { m.Follow(ctx, f.Log) })
	return m
}

func (f *follower) followNodes(ctx context.Context, wanted bool) {
	switch {
	case wanted && f.nodes == nil:
		f.Log.Info("watching all Nodes, since the policy needs their ranges")
		ctx, f.stopNodes = context.WithCancel(ctx)
		f.nodes = start(ctx, f, allNodes(f.client))
	case !wanted && f.nodes != nil:
		f.Log.Info("no longer watching all Nodes")
		f.stopNodes()
		f.nodes = nil
	}
}

// write leaves the ranges to a tick, so that Nodes that join together cost one sync.
func (f *follower) write(ticked bool) error {
	if err := f.openWriter(); err != nil {
		return err
	}
	err := errors.Join(f.node.Flush(f.writeNode), f.namespaces.Flush(f.writeNamespaces), f.pods.Flush(f.writePods), f.writeSelections())
	switch {
	case !ticked:
		return err
	case f.nodes == nil:
		// Unwatched, they would go stale.
		return errors.Join(err, f.writer.SetRanges(nil))
	}
	return errors.Join(err, f.nodes.Flush(f.writeRanges))
}

func (f *follower) openWriter() (err error) {
	if f.writer != nil && !f.writer.Lost() {
		return nil
	}
	if f.writer != nil {
		f.writer.Close()
	}
	f.pods.ForgetWritten()
	f.namespaces.ForgetWritten()
	f.node.ForgetWritten()
	if f.nodes != nil {
		f.nodes.ForgetWritten()
	}
	for _, s := range f.selections {
		s.ForgetWritten()
	}
	f.writer, err = f.store.Writer()
	return err
}

// writeNode keeps the last labels of a Node that is deleted: its pods may still run.
func (f *follower) writeNode(nodes []labelled) error {
	if node, _ := f.node.Only(); f.NodeUID != nil {
		f.NodeUID(node.id.UID)
	}
	if len(nodes) == 0 {
		f.Log.Warn("the cluster has no Node of this name", "node", f.NodeName)
		return nil
	}
	return f.writer.SetNode(f.NodeName, nodes[0].labels)
}

func (f *follower) writeNamespaces(all []labelled) error {
	byName := make(map[string]facts.Labels, len(all))
	for _, namespace := range all {
		byName[namespace.id.Name] = namespace.labels
	}
	return f.writer.SetNamespaces(byName)
}

func (f *follower) writePods(all []labelled) error {
	byID := make(map[facts.PodID]facts.Labels, len(all))
	for _, pod := range all {
		byID[pod.id] = pod.labels
	}
	return f.writer.SetPods(byID)
}

func (f *follower) writeRanges(nodes []facts.Ranges) error {
	var all facts.Ranges
	for _, node := range nodes {
		all.Pods, all.Nodes = append(all.Pods, node.Pods...), append(all.Nodes, node.Nodes...)
	}
	return f.writer.SetRanges(&all)
}

// report logs a fault once, however long it lasts.
func (f *follower) report(err error) {
	if err != nil && err.Error() != f.lastFault {
		f.lastFault = err.Error()
		f.Log.Error("cannot store what the API server says; will try again", "error", err)
	}
	ready := f.pods.Written() && f.namespaces.Written() && f.node.Written() && (f.nodes == nil || f.nodes.Written())
	for _, s := range f.selections {
		ready = ready && s.Written()
	}
	if ready == f.ready {
		return
	}
	if f.ready = ready; ready {
		f.lastFault = ""
		f.Log.Info("the cluster's labels are stored", "folder", f.store.Dir, "ranges", f.nodes != nil)
	}
	if f.Ready != nil {
		f.Ready(ready)
	}
}
