// Package status keeps this Node's row of kubectl get ipmasqnodes.
package status

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"reflect"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/kube/mirror"
	"ip-masq/pkg/internal/store/nodestatus"
)

const (
	poll = 500 * time.Millisecond
	// A whole fleet may be retrying.
	retryAfter  = 15 * time.Second
	callTimeout = 10 * time.Second
	manager     = "ip-masq"
)

// Resource is defined by the chart.
var Resource = schema.GroupVersionResource{Group: "ip-masq.internal", Version: "v1", Resource: "ipmasqnodes"}

// row is all that we write of an IPMasqNode.
type row struct {
	metav1.TypeMeta
	Metadata struct {
		Name   string                  `json:"name"`
		Owners []metav1.OwnerReference `json:"ownerReferences"`
	} `json:"metadata"`
	Status nodestatus.Row `json:"status"`
}

// Publisher tells of one node.
type Publisher struct {
	// Rows is a client for Resource.
	Rows   dynamic.ResourceInterface
	Client corev1.CoreV1Interface
	// Namespace is that of the policy's ConfigMaps.
	Namespace, NodeName, StatusDir string
	// NodeUID returns "" while there is no such Node.
	NodeUID func() string
	Log     *slog.Logger

	stored *mirror.Mirror[row]
	// configMaps holds the digest of each, by its name.
	configMaps map[string]*mirror.Mirror[string]
	// sent is what was last written, unless the stored row has changed since.
	sent []byte
}

// Run returns when ctx ends. While the resource is not defined, it writes nothing.
func (p *Publisher) Run(ctx context.Context) {
	p.stored, p.configMaps = &mirror.Mirror[row]{Kind: p.ownRow()}, map[string]*mirror.Mirror[string]{}
	go p.stored.Follow(ctx, p.Log)
	for _, name := range []string{config.OurConfigMap, config.AgentConfigMap} {
		p.configMaps[name] = &mirror.Mirror[string]{Kind: p.configMap(name)}
		go p.configMaps[name].Follow(ctx, p.Log)
	}
	for {
		pause := poll
		if err := p.publish(ctx); err != nil && ctx.Err() == nil {
			p.Log.Warn("cannot write this Node's status; will try again", "error", err)
			pause = retryAfter
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (p *Publisher) publish(ctx context.Context) error {
	_ = p.stored.Flush(func([]row) error { p.sent = nil; return nil }) // that cannot fail
	stored, known := p.stored.Only()
	if !known {
		return nil
	}
	wanted, err := p.wanted()
	if wanted == nil {
		return err
	}
	data, _ := json.Marshal(wanted) // names and numbers always encode
	// The stored row lags behind a write, and an older definition may drop a part of it.
	if bytes.Equal(data, p.sent) || p.sent == nil && reflect.DeepEqual(*wanted, stored) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err = p.Rows.Patch(ctx, p.NodeName, types.ApplyPatchType, data, metav1.PatchOptions{FieldManager: manager, Force: new(true)})
	if err == nil || apierrors.IsNotFound(err) {
		p.sent = data
	}
	return err
}

// wanted is nil until the agent and the API server have both said their part.
func (p *Publisher) wanted() (*row, error) {
	status, err := nodestatus.Read(p.StatusDir)
	uid := p.NodeUID()
	if err != nil || status.Row.Policy == "" || uid == "" {
		return nil, err
	}
	r := &row{TypeMeta: metav1.TypeMeta{APIVersion: Resource.GroupVersion().String(), Kind: "IPMasqNode"}, Status: status.Row}
	r.Metadata.Name = p.NodeName
	r.Metadata.Owners = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: p.NodeName, UID: types.UID(uid)}}
	for name, m := range p.configMaps {
		current, known := m.Only()
		if !known {
			return nil, nil
		}
		if current != status.ConfigMaps[name] && r.Status.Policy != nodestatus.NotInstalled {
			r.Status.Policy = nodestatus.Pending
		}
	}
	return r, nil
}

// Replaced takes the addresses out of the row of a Node that may be dead. One that lives writes them again.
func (p *Publisher) Replaced(ctx context.Context, nodeName string) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := p.Rows.Patch(ctx, nodeName, types.MergePatchType, []byte(`{"status": {"holds": null}}`), metav1.PatchOptions{FieldManager: manager})
	if err != nil && !apierrors.IsNotFound(err) {
		p.Log.Warn("cannot update the former holder's status, which may still show the address", "node", nodeName, "error", err)
	}
}

func (p *Publisher) ownRow() mirror.Kind[row] {
	onlyOwn := fields.OneTermEqualSelector("metadata.name", p.NodeName).String()
	return mirror.Kind[row]{
		Name: "this Node's status", Example: &unstructured.Unstructured{},
		Source: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				options.FieldSelector = onlyOwn
				return p.Rows.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = onlyOwn
				return p.Rows.Watch(ctx, options)
			},
		},
		Keep: func(o metav1.Object) (r row) {
			// A row that cannot be read differs from the wanted one, and is written again.
			data, _ := json.Marshal(o)
			_ = json.Unmarshal(data, &r)
			return r
		},
		Equal: func(a, b row) bool { return reflect.DeepEqual(a, b) },
	}
}

func (p *Publisher) configMap(name string) mirror.Kind[string] {
	return mirror.Kind[string]{
		Name: "the ConfigMap " + name, Example: &v1.ConfigMap{},
		Source: cache.NewListWatchFromClient(p.Client.RESTClient(), "configmaps", p.Namespace, fields.OneTermEqualSelector("metadata.name", name)),
		Keep: func(o metav1.Object) string {
			files := map[string][]byte{}
			maps.Copy(files, o.(*v1.ConfigMap).BinaryData)
			for key, text := range o.(*v1.ConfigMap).Data {
				files[key] = []byte(text)
			}
			return nodestatus.Digest(files)
		},
		Equal: func(a, b string) bool { return a == b },
	}
}
