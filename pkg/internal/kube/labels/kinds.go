package labels

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"ip-masq/pkg/internal/store/facts"
)

// nodesPerPage bounds memory: a whole Node, with its images and managed fields, is tens of KiB.
const nodesPerPage = 100

// kind is some objects of the API, and the little that is kept of each.
type kind[T any] struct {
	name    string
	example runtime.Object
	source  cache.ListerWatcherWithContext
	keep    func(metav1.Object) T
	equal   func(a, b T) bool
}

type labelled struct {
	id     facts.PodID
	labels facts.Labels
}

func labelledKind(client corev1.CoreV1Interface, name, resource string, example runtime.Object, which fields.Selector) kind[labelled] {
	return kind[labelled]{
		name: name, example: example,
		source: cache.NewListWatchFromClient(client.RESTClient(), resource, metav1.NamespaceAll, which),
		keep: func(o metav1.Object) labelled {
			// The runtime knows a static pod by the UID that kubelet made up, not by its mirror's.
			uid := cmp.Or(o.GetAnnotations()[v1.MirrorPodAnnotationKey], string(o.GetUID()))
			return labelled{facts.PodID{UID: uid, Namespace: o.GetNamespace(), Name: o.GetName()}, o.GetLabels()}
		},
		equal: func(a, b labelled) bool { return a.id == b.id && maps.Equal(a.labels, b.labels) },
	}
}

func podsOf(client corev1.CoreV1Interface, node string) kind[labelled] {
	return labelledKind(client, "this node's pods", "pods", &v1.Pod{}, fields.OneTermEqualSelector("spec.nodeName", node))
}

func namespaces(client corev1.CoreV1Interface) kind[labelled] {
	return labelledKind(client, "namespaces", "namespaces", &v1.Namespace{}, fields.Everything())
}

func oneNode(client corev1.CoreV1Interface, name string) kind[labelled] {
	return labelledKind(client, "this Node", "nodes", &v1.Node{}, fields.OneTermEqualSelector("metadata.name", name))
}

func allNodes(client corev1.CoreV1Interface) kind[facts.Ranges] {
	return kind[facts.Ranges]{
		name: "all Nodes", example: &v1.Node{},
		source: &cache.ListWatch{
			WatchFuncWithContext: client.Nodes().Watch,
			ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
				return listBareNodes(ctx, client.Nodes())
			},
		},
		keep:  func(o metav1.Object) facts.Ranges { return rangesOf(o.(*v1.Node)) },
		equal: func(a, b facts.Ranges) bool { return slices.Equal(a.Pods, b.Pods) && slices.Equal(a.Nodes, b.Nodes) },
	}
}

// listBareNodes strips each page before it asks for the next. client-go's own
// list holds every Node whole, and asks in a way that makes the server ignore the limit.
func listBareNodes(ctx context.Context, client corev1.NodeInterface) (*v1.NodeList, error) {
	all := &v1.NodeList{}
	for options := (metav1.ListOptions{Limit: nodesPerPage}); ; {
		page, err := client.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			node := &page.Items[i]
			all.Items = append(all.Items, v1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: node.Name},
				Spec:       v1.NodeSpec{PodCIDR: node.Spec.PodCIDR, PodCIDRs: node.Spec.PodCIDRs},
				Status:     v1.NodeStatus{Addresses: node.Status.Addresses},
			})
		}
		if all.ResourceVersion, options.Continue = page.ResourceVersion, page.Continue; page.Continue == "" {
			return all, nil
		}
	}
}

// rangesOf skips what is no address: the API server does not check a Node's status.
func rangesOf(node *v1.Node) (r facts.Ranges) {
	for _, text := range append([]string{node.Spec.PodCIDR}, node.Spec.PodCIDRs...) {
		prefix, _ := netip.ParsePrefix(text)
		if prefix = prefix.Masked(); facts.IsUsable(prefix) && !slices.Contains(r.Pods, prefix) {
			r.Pods = append(r.Pods, prefix)
		}
	}
	for _, address := range node.Status.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil && address.Type == v1.NodeInternalIP {
			r.Nodes = append(r.Nodes, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		}
	}
	return r
}
