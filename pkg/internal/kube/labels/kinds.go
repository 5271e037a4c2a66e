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
	"k8s.io/apimachinery/pkg/watch"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"ip-masq/pkg/internal/input/selector"
	"ip-masq/pkg/internal/kube/mirror"
	"ip-masq/pkg/internal/store/facts"
)

// nodesPerPage bounds memory: a whole Node, with its images and managed fields, is tens of KiB.
const nodesPerPage = 100

type labelled struct {
	id     facts.PodID
	labels facts.Labels
}

func labelledKind(client corev1.CoreV1Interface, name, resource string, example runtime.Object, which fields.Selector) mirror.Kind[labelled] {
	return mirror.Kind[labelled]{
		Name: name, Example: example,
		Source: cache.NewListWatchFromClient(client.RESTClient(), resource, metav1.NamespaceAll, which),
		Keep: func(o metav1.Object) labelled {
			// The runtime knows a static pod by the UID that kubelet made up, not by its mirror's.
			uid := cmp.Or(o.GetAnnotations()[v1.MirrorPodAnnotationKey], string(o.GetUID()))
			return labelled{facts.PodID{UID: uid, Namespace: o.GetNamespace(), Name: o.GetName()}, o.GetLabels()}
		},
		Equal: func(a, b labelled) bool { return a.id == b.id && maps.Equal(a.labels, b.labels) },
	}
}

func podsOf(client corev1.CoreV1Interface, node string) mirror.Kind[labelled] {
	return labelledKind(client, "this node's pods", "pods", &v1.Pod{}, fields.OneTermEqualSelector("spec.nodeName", node))
}

func namespaces(client corev1.CoreV1Interface) mirror.Kind[labelled] {
	return labelledKind(client, "namespaces", "namespaces", &v1.Namespace{}, fields.Everything())
}

func oneNode(client corev1.CoreV1Interface, name string) mirror.Kind[labelled] {
	return labelledKind(client, "this Node", "nodes", &v1.Node{}, fields.OneTermEqualSelector("metadata.name", name))
}

func allNodes(client corev1.CoreV1Interface) mirror.Kind[facts.Ranges] {
	return mirror.Kind[facts.Ranges]{
		Name: "all Nodes", Example: &v1.Node{},
		Source: bareNodes(client.Nodes(), ""),
		Keep:   func(o metav1.Object) facts.Ranges { return rangesOf(o.(*v1.Node)) },
		Equal:  func(a, b facts.Ranges) bool { return slices.Equal(a.Pods, b.Pods) && slices.Equal(a.Nodes, b.Nodes) },
	}
}

// selectedNodes has the server do the selecting, so that no Node's labels need be kept.
func selectedNodes(client corev1.CoreV1Interface, text string) mirror.Kind[facts.SelectedNode] {
	query := text
	if text == (selector.Selector{}).String() {
		query = ""
	}
	return mirror.Kind[facts.SelectedNode]{
		Name: "the Nodes with " + text, Example: &v1.Node{},
		Source: bareNodes(client.Nodes(), query),
		Keep:   func(o metav1.Object) facts.SelectedNode { return asSelected(o.(*v1.Node)) },
		Equal:  func(a, b facts.SelectedNode) bool { return a == b },
	}
}

// asSelected gives no address to a Node that has no IPv4 one yet.
func asSelected(node *v1.Node) facts.SelectedNode {
	selected := facts.SelectedNode{Name: node.Name, Cordoned: node.Spec.Unschedulable}
	own := rangesOf(node).Nodes
	if i := slices.IndexFunc(own, func(p netip.Prefix) bool { return facts.CanServe(p.Addr()) }); i >= 0 {
		selected.Address = own[i].Addr()
	}
	return selected
}

func bareNodes(client corev1.NodeInterface, labelSelector string) *cache.ListWatch {
	return &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector = labelSelector
			return client.Watch(ctx, options)
		},
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			return listBareNodes(ctx, client, labelSelector)
		},
	}
}

// listBareNodes strips each page before it asks for the next. client-go's own
// list holds every Node whole, and asks in a way that makes the server ignore the limit.
func listBareNodes(ctx context.Context, client corev1.NodeInterface, labelSelector string) (*v1.NodeList, error) {
	all := &v1.NodeList{}
	for options := (metav1.ListOptions{Limit: nodesPerPage, LabelSelector: labelSelector}); ; {
		page, err := client.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			node := &page.Items[i]
			all.Items = append(all.Items, v1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: node.Name},
				Spec:       v1.NodeSpec{PodCIDR: node.Spec.PodCIDR, PodCIDRs: node.Spec.PodCIDRs, Unschedulable: node.Spec.Unschedulable},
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
