package main

import (
	"fmt"
	"log"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"ip-masq/integration/fakeapi"
	"ip-masq/integration/lab"
)

const (
	clusterNodes, clusterNamespaces, localPods = 5000, 1000, 250

	thisNode, selectedSource = "node-0", "192.0.2.9"
	// No sync is due by the clock, so any that comes has an event for its cause.
	clusterPolicy = `resyncInterval: 1h
nonMasqueradeCIDRs: [kubernetes-pods, kubernetes-nodes]
workloads: [{podSelector: {matchLabels: {app: selected}}, snat: [{to: ` + selectedSource + `}]}]
`
)

type clusterFigures struct {
	peakMiB, watchMiB, heartbeatWrites, heartbeatSyncs float64
	relabel, join, add                                 samples
}

// clusterReport measures a node of a large cluster, on each back end.
func (b *bench) clusterReport() (text string, missed int) {
	log.Print("Following 5,000 Nodes.")
	figures := map[string]clusterFigures{}
	for _, backend := range []lab.Backend{lab.Nftables, lab.NFT} {
		figures[backend.Name] = b.measureCluster(backend)
		b.closeNodes()
	}
	var out strings.Builder
	fmt.Fprintf(&out, "Measured on %s. A Node is %.0f KiB as protobuf.\n\n", machine(), float64(fakeapi.BusyNode(1).Size())/1024)
	missed = writeTargets(&out, []target{
		{name: "Peak memory of `ip-masq-kube`, MiB", limits: [2]float64{100, 100}, measure: func(b string) float64 { return figures[b].peakMiB }},
		{name: "Files written for 5,000 heartbeats", never: true, measure: func(b string) float64 { return figures[b].heartbeatWrites }},
		{name: "Syncs for them", never: true, measure: func(b string) float64 { return figures[b].heartbeatSyncs }},
		{name: "A label moves a pod, slowest of 10, seconds", limits: [2]float64{2, 2}, measure: func(b string) float64 { return figures[b].relabel.at(1) }},
		{name: "A new Node is exempt, slowest of 5, seconds", measure: func(b string) float64 { return figures[b].join.at(1) }},
		{name: "ADD, median of 20, ms", measure: func(b string) float64 { return figures[b].add.median() }},
		{name: "Peak memory of `sync --watch`, MiB", measure: func(b string) float64 { return figures[b].watchMiB }},
	})
	return out.String(), missed
}

// clusterNode is a node with the real ip-masq-kube and sync --watch, and a fake API server on its loopback.
type clusterNode struct {
	*lab.Node
	api           *fakeapi.Server
	network       lab.Network
	kube, watcher *lab.Process
	pod           *lab.Container
}

func (b *bench) measureCluster(backend lab.Backend) (f clusterFigures) {
	n := b.newClusterNode(backend)
	defer n.api.Stop()
	f.heartbeatWrites, f.heartbeatSyncs = n.beatAllHearts()
	for i := range 10 {
		app, source := []string{"selected", "other"}[i%2], []string{selectedSource, lab.NodeV4}[i%2]
		f.relabel = append(f.relabel, n.timeChange(fakeapi.BusyPod(0, thisNode, app), "203.0.113.9", source))
	}
	for i := range 5 {
		node := fakeapi.BusyNode(clusterNodes + i)
		f.join = append(f.join, n.timeChange(node, node.Status.Addresses[0].Address, n.pod.V4()))
	}
	last := n.plug(localPods)
	for range 20 {
		f.add = append(f.add, milliseconds(n.Plugin(last.Call("ADD", n.network))))
		check(n.Plugin(last.Call("DEL", n.network)).Err())
	}

	// After an outage it lists all Nodes again, beside those that it has.
	n.api.Stop()
	late := fakeapi.BusyNode(2 * clusterNodes)
	n.api.Put(late)
	n.api.Compact()
	check(n.Do(n.api.Resume))
	n.awaitSource(late.Status.Addresses[0].Address, n.pod.V4())
	f.peakMiB, f.watchMiB = peakMiB(n.kube), peakMiB(n.watcher)
	return f
}

func (b *bench) newClusterNode(backend lab.Backend) *clusterNode {
	n := &clusterNode{Node: b.newNode(), network: lab.NewNetwork(networkName, bridge(), backend.Plugin("{}"))}
	check(n.Do(func() (err error) {
		n.api, err = fakeapi.Start()
		return err
	}))
	for i := range clusterNodes {
		n.api.Put(fakeapi.BusyNode(i))
	}
	for i := range clusterNamespaces {
		n.api.Put(fakeapi.BusyNamespace(i))
	}
	for i := range localPods + 1 {
		n.api.Put(fakeapi.BusyPod(i, thisNode, "other"))
	}
	check(n.WriteFile(policyFile, clusterPolicy))
	check(n.WriteFile(n.Dir+"/kubeconfig", n.api.Kubeconfig()))
	n.kube = must(n.Start(lab.Command{Args: []string{
		b.program("ip-masq-kube"), "--kubeconfig", n.Dir + "/kubeconfig", "--node", thisNode, "--data-dir", lab.DataDir,
	}}))
	n.pod = n.sandbox(0)
	check(n.pod.Add(n.network))
	for i := 1; i < localPods; i++ {
		check(n.Plugin(n.plug(i).Call("ADD", n.network)).Err())
	}
	n.watcher = must(n.Start(lab.Command{Args: []string{n.Binary, "sync", "--watch"}}))
	n.awaitSource(fakeapi.BusyNode(clusterNodes - 1).Status.Addresses[0].Address, n.pod.V4())
	return n
}

func (n *clusterNode) sandbox(i int) *lab.Container {
	pod := fakeapi.BusyPod(i, thisNode, "")
	return must(n.NewContainer(otherID(i))).Arg("K8S_POD_UID", string(pod.UID)).Arg("K8S_POD_NAMESPACE", pod.Namespace).Arg("K8S_POD_NAME", pod.Name)
}

func (n *clusterNode) plug(i int) *lab.Container {
	c := n.sandbox(i)
	check(c.PlugInto(bridgeName, netip.MustParsePrefix(otherAddress(i)+"/16")))
	return c
}

// beatAllHearts counts the files that change, and whether a sync comes. timeChange proves that both would show.
func (n *clusterNode) beatAllHearts() (writes, syncs float64) {
	n.awaitQuiet()
	files, synced, sent := n.clusterFiles(), n.lastSync(), n.api.Sent()
	for i := range clusterNodes {
		n.api.Put(fakeapi.BusyNode(i))
	}
	n.await("the heartbeats to be sent", func() bool { return n.api.Sent() > sent+clusterNodes })
	n.awaitQuiet()
	for line := range strings.Lines(n.clusterFiles()) {
		if !strings.Contains(files, line) {
			writes++
		}
	}
	if n.lastSync() != synced {
		syncs = 1
	}
	return writes, syncs
}

// timeChange returns the seconds from a change in the API server to a packet that shows it.
func (n *clusterNode) timeChange(change fakeapi.Object, destination, source string) float64 {
	n.awaitQuiet()
	files, synced := n.clusterFiles(), n.lastSync()
	if must(n.pod.SeenBy(destination)) == source {
		check(fmt.Errorf("%s sees %s before the change", destination, source))
	}
	start := time.Now()
	n.api.Put(change)
	n.awaitSource(destination, source)
	elapsed := time.Since(start)
	n.await("the write and the sync to show", func() bool { return n.clusterFiles() != files && n.lastSync() != synced })
	return elapsed.Seconds()
}

func (n *clusterNode) awaitSource(destination, source string) {
	n.await(destination+" to see "+source, func() bool { return must(n.pod.SeenBy(destination)) == source })
}

// awaitQuiet returns when no sync has run for a second.
func (n *clusterNode) awaitQuiet() {
	n.await("the node to be idle", func() bool {
		before := n.lastSync()
		time.Sleep(time.Second)
		return before != "" && n.Sh("flock --nonblock "+lab.DataDir+"/lock true") == nil && n.lastSync() == before
	})
}

func (n *clusterNode) await(what string, done func() bool) {
	for start := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > 2*time.Minute {
			check(fmt.Errorf("gave up waiting for %s:\n%.2000s\n%.2000s", what, n.kube.Output(), n.watcher.Output()))
		}
	}
}

func (n *clusterNode) clusterFiles() string {
	return must(n.Run("find", lab.DataDir+"/cluster", "-printf", `%p %i %C@\n`)) + "\n"
}

func (n *clusterNode) lastSync() string {
	return gjson.Get(must(n.ReadFile(lab.DataDir+"/state.json")), "lastGoodSync").String()
}

func peakMiB(p *lab.Process) float64 {
	_, status, _ := strings.Cut(string(must(os.ReadFile("/proc/"+strconv.Itoa(p.Pid())+"/status"))), "VmHWM:")
	return must(strconv.ParseFloat(strings.Fields(status)[0], 64)) / 1024
}
