package integration_test

import (
	"path/filepath"
	"slices"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/tidwall/gjson"

	"ip-masq/integration/lab"
)

const rangesWanted = lab.DataDir + "/cluster/ranges-wanted"

type labelSet = map[string]string

// knownPod is a pod as the API server has it.
type knownPod struct {
	UID, Namespace, Name string
	Labels               labelSet
}

// clusterView is what ip-masq-kube would have written on a node.
type clusterView struct {
	node       *lab.Node
	pods       []knownPod
	namespaces map[string]labelSet
	nodeLabels labelSet
	ranges     lab.Config
}

func newClusterView(node *lab.Node) *clusterView {
	return &clusterView{node: node, namespaces: map[string]labelSet{}}
}

func (v *clusterView) command(onDemand bool) lab.Command {
	return lab.Command{Args: []string{filepath.Join(must(lab.Checkout()), "bin/feed")}, Stdin: lab.Config{
		"dataDir": lab.DataDir, "pods": v.pods, "namespaces": v.namespaces, "node": v.nodeLabels, "ranges": v.ranges, "onDemand": onDemand,
	}.JSON()}
}

func (v *clusterView) write() {
	GinkgoHelper()
	Expect(v.node.Exec(v.command(false)).Err()).To(Succeed())
}

// setPod replaces the pod of that name.
func (v *clusterView) setPod(pod knownPod) {
	GinkgoHelper()
	v.pods = append(slices.DeleteFunc(v.pods, func(p knownPod) bool { return p.Namespace == pod.Namespace && p.Name == pod.Name }), pod)
	v.write()
}

func (v *clusterView) setNamespace(name string, labels labelSet) {
	GinkgoHelper()
	v.namespaces[name] = labels
	v.write()
}

func (v *clusterView) setRanges(pods, nodes []string) {
	GinkgoHelper()
	v.ranges = lab.Config{"pods": pods, "nodes": nodes}
	v.write()
}

func (p knownPod) with(labels labelSet) knownPod {
	p.Labels = labels
	return p
}

// sandbox returns the pod's container, on no network yet.
func (p knownPod) sandbox(node *lab.Node) *lab.Container {
	GinkgoHelper()
	return must(node.NewContainer("sandbox-"+p.UID)).Arg("K8S_POD_UID", p.UID).Arg("K8S_POD_NAMESPACE", p.Namespace).Arg("K8S_POD_NAME", p.Name)
}

// nameOnly is sandbox under cri-dockerd, which sends no UID.
func (p knownPod) nameOnly(node *lab.Node) *lab.Container {
	GinkgoHelper()
	return must(node.NewContainer("sandbox-"+p.UID)).Arg("K8S_POD_NAMESPACE", p.Namespace).Arg("K8S_POD_NAME", p.Name)
}

func (p knownPod) start(node *lab.Node, network lab.Network) *lab.Container {
	GinkgoHelper()
	c := p.sandbox(node)
	Expect(c.Add(network)).To(Succeed())
	return c
}

// startWatching returns once sync --watch has made its first round, so that only an event explains the next.
func startWatching(node *lab.Node) *lab.Process {
	GinkgoHelper()
	before := lastSync(node)
	watcher := must(node.Start(lab.Command{Args: []string{node.Binary, "sync", "--watch"}}))
	Eventually(lastSync).WithArguments(node).ShouldNot(Equal(before))
	return watcher
}

func lastSync(node *lab.Node) string {
	state, _ := node.ReadFile(lab.DataDir + "/state.json")
	return gjson.Get(state, "lastGoodSync").String()
}
