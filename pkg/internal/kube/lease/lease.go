// Package lease elects the holder of each floating address whose gateway has a
// nodeSelector. The election is client-go's, and the address is the watcher's.
package lease

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/holding"
)

// DefaultNamespace holds nothing but these Leases, each named by its address.
const DefaultNamespace = "ip-masq-leases"

const (
	// With client-go's jitter a standby looks each 0.55 s at least. It may see the last renewal that late,
	// and the Lease's end too. With a probe of 0.6 s, that replaces a dead holder within 6 s.
	leaseDuration, renewDeadline, retryPeriod = 4 * time.Second, 3 * time.Second, 250 * time.Millisecond
	// A holder judges itself each retryPeriod, and spares etcd most of those writes.
	renewInterval = 900 * time.Millisecond
	// deference is how long a Node waits for each rank that is better than its own.
	deference = time.Second

	// CallTimeout is for the client, so that one lost call does not cost the Lease.
	CallTimeout = 2 * time.Second
	poll        = 200 * time.Millisecond
)

// Elections takes part in one for each of the node's posts.
type Elections struct {
	Leases              coordinationv1.LeasesGetter
	Namespace, NodeName string
	Cluster             facts.Cluster
	Holder              holding.Holder
	// Replaced, if set, is told of a Node from which this one has taken a Lease.
	Replaced func(ctx context.Context, nodeName string)
}

// Run returns when ctx ends. It leaves the Leases and the addresses as they are,
// and so it does while the watcher is away.
func (e *Elections) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	stops := map[netip.Addr]context.CancelFunc{}
	for tick := time.Tick(poll); ctx.Err() == nil; {
		posts, _ := e.Holder.Posts() // a watcher with no post does not listen
		for address, stop := range stops {
			if !slices.ContainsFunc(posts, func(p holding.Post) bool { return p.Address == address }) {
				stop()
				delete(stops, address)
			}
		}
		for _, post := range posts {
			if stops[post.Address] == nil {
				ctx, stop := context.WithCancel(ctx)
				stops[post.Address] = stop
				running.Go(func() { e.stand(ctx, post.Address) })
			}
		}
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}

// stand runs the elector again whenever it gives up. That it has missed a renewal is no reason to let go.
func (e *Elections) stand(ctx context.Context, address netip.Addr) {
	l := e.lockOf(address)
	for ctx.Err() == nil {
		leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
			Lock: l, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod,
			Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) {}, OnStoppedLeading: func() {}},
		})
	}
}

func (e *Elections) lockOf(address netip.Addr) *lock {
	return &lock{Elections: e, address: address, Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: e.Namespace, Name: address.String()},
		Client:     e.Leases,
		LockConfig: resourcelock.ResourceLockConfig{Identity: e.NodeName},
	}}
}
