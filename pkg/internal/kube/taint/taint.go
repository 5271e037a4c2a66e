// Package taint takes the start-up taint off this Node once the policy is in force.
package taint

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
)

const (
	poll        = 250 * time.Millisecond
	retryAfter  = 5 * time.Second
	callTimeout = 10 * time.Second
)

// Remover looks after one Node.
type Remover struct {
	Client   corev1.CoreV1Interface
	NodeName string
	// Key is the taint's, whatever its value and effect.
	Key     string
	InForce func() bool
	Log     *slog.Logger
}

// Run returns when ctx ends. It keeps watching, since a Node may be tainted or registered anew.
func (r Remover) Run(ctx context.Context) {
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(r.Client.RESTClient(), "nodes", "", fields.OneTermEqualSelector("metadata.name", r.NodeName)),
		ObjectType:    &v1.Node{},
		Handler:       cache.ResourceEventHandlerFuncs{},
	})
	go informer.RunWithContext(ctx)
	for {
		pause := poll
		if node, found, _ := store.GetByKey(r.NodeName); found {
			if err := r.remove(ctx, node.(*v1.Node)); err != nil && ctx.Err() == nil {
				r.Log.Warn("cannot remove the taint; will try again", "key", r.Key, "error", err)
				pause = retryAfter
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (r Remover) remove(ctx context.Context, node *v1.Node) error {
	patch := removal(node.Spec.Taints, r.Key)
	if patch == nil || !r.InForce() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := r.Client.Nodes().Patch(ctx, r.NodeName, types.JSONPatchType, patch, metav1.PatchOptions{}); err != nil {
		return err
	}
	r.Log.Info("the policy is in force, so the taint is removed", "key", r.Key)
	return nil
}

// removal returns a patch that fails, rather than take another's taint, if the list has changed.
func removal(taints []v1.Taint, key string) []byte {
	var operations []string
	for i, taint := range slices.Backward(taints) {
		if taint.Key == key {
			operations = append(operations,
				fmt.Sprintf(`{"op":"test","path":"/spec/taints/%d/key","value":%q}`, i, key),
				fmt.Sprintf(`{"op":"remove","path":"/spec/taints/%d"}`, i))
		}
	}
	if operations == nil {
		return nil
	}
	return []byte("[" + strings.Join(operations, ",") + "]")
}
