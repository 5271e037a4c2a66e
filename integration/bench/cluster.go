package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"ip-masq/integration/fakeapi"
	"ip-masq/integration/lab"
)

const (
	clusterNodes, clusterNamespaces, localPods = 5000, 1000, 250

	agentMetrics             = "127.0.0.1:9641"
	clusterConflist          = "/etc/cni/net.d/10-pods.conflist"
	thisNode, selectedSource = "node-0", "192.0.2.9"
	// No sync is due by the clock, so any that comes has an event for its cause.
	clusterPolicy = `resyncInterval: 1h
nonMasqueradeCIDRs: [kubernetes-pods, kubernetes-nodes]
workloads: [{podSelector: {matchLabels: {app: selected}}, snat: [{to: ` + selectedSource + `}]}]
`
	// Only nftables can have it. This node is one of the ten.
	selectedGateway = `gateways: [{name: partner, nodeSelector: {matchLabels: {egress: ""}}}]
snat: [{gateway: partner, protocol: tcp, ports: [22]}]
`
	gatewayNodes = 10
)

type clusterFigures struct {
	peakMiB, watchMiB, heartbeatWrites, heartbeatRows, heartbeatSyncs float64
	add, addOfUsual, gatewayAdd                                       float64
	relabel, join                                                     samples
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
		{name: "Statuses written for them", never: true, measure: func(b string) float64 { return figures[b].heartbeatRows }},
		{name: "Syncs for them", never: true, measure: func(b string) float64 { return figures[b].heartbeatSyncs }},
		{name: "A label moves a pod, slowest of 10, seconds", limits: [2]float64{2, 2}, measure: func(b string) float64 { return figures[b].relabel.at(1) }},
		{name: "A new Node is exempt, slowest of 5, seconds", measure: func(b string) float64 { return figures[b].join.at(1) }},
		{name: "ADD, median of 50, ms", measure: func(b string) float64 { return figures[b].add }},
		{name: "That ADD ÷ the usual one at 110", limits: [2]float64{1.5}, measure: func(b string) float64 { return figures[b].addOfUsual }},
		{name: "Peak memory of the agent, MiB", measure: func(b string) float64 { return figures[b].watchMiB }},
	})
	fmt.Fprintf(&out, "\nOn nftables, all but the ADD is measured with a gateway of %d selected Nodes, this one among them. With that an ADD takes %.3g ms.\n",
		gatewayNodes, figures[lab.Nftables.Name].gatewayAdd)
	return out.String(), missed
}

// clusterNode is a node with the real ip-masq-kube and agent, and a fake API server on its loopback.
type clusterNode struct {
	*lab.Node
	api           *fakeapi.Server
	network       lab.Network
	kube, watcher *lab.Process
	pod, newcomer *lab.Container
}

func (b *bench) measureCluster(backend lab.Backend) (f clusterFigures) {
	n := b.newClusterNode(backend)
	defer n.api.Stop()
	plain := b.newOurNode(variant{backend: backend.Name, others: usual})
	f.add, f.addOfUsual = n.timeAdds(b, plain)
	if backend.Name == lab.Nftables.Name {
		n.becomeGateway()
		f.gatewayAdd, _ = n.timeAdds(b, plain)
	}
	rows := n.awaitRow(localPods)
	f.heartbeatWrites, f.heartbeatSyncs = n.beatAllHearts()
	if f.heartbeatRows = float64(n.api.RowWrites() - rows); f.heartbeatRows > 0 {
		log.Print("The status has become ", n.api.Row(thisNode).Object["status"])
	}
	for i := range 10 {
		app, source := []string{"selected", "other"}[i%2], []string{selectedSource, lab.NodeV4}[i%2]
		f.relabel = append(f.relabel, n.timeChange(fakeapi.BusyPod(0, thisNode, app), "203.0.113.9", source))
	}
	for i := range 5 {
		node := fakeapi.BusyNode(clusterNodes + i)
		f.join = append(f.join, n.timeChange(node, node.Status.Addresses[0].Address, n.pod.V4()))
	}
	check(n.Plugin(n.newcomer.Call("ADD", n.network)).Err())
	n.awaitRow(localPods + 1)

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
		n.api.Put(benchNode(i))
	}
	for i := range clusterNamespaces {
		n.api.Put(fakeapi.BusyNamespace(i))
	}
	for i := range localPods + 1 {
		n.api.Put(fakeapi.BusyPod(i, thisNode, "other"))
	}
	n.api.DefineRows()
	check(n.WriteFile(policyFile, clusterPolicy))
	check(n.WriteFile(clusterConflist, n.network.JSON()))
	check(n.Sh("cd " + n.Dir + "; mkdir status ip-masq"))
	check(n.WriteFile(n.Dir+"/kubeconfig", n.api.Kubeconfig()))
	n.kube = must(n.Start(lab.Command{Args: []string{
		b.program("ip-masq-kube"), "--kubeconfig", n.Dir + "/kubeconfig", "--node", thisNode, "--data-dir", lab.DataDir,
		"--status-dir", n.Dir + "/status", "--policy-namespace", "kube-system",
	}}))
	n.pod = n.sandbox(0)
	check(n.pod.Add(n.network))
	for i := 1; i < localPods; i++ {
		check(n.Plugin(n.plug(i).Call("ADD", n.network)).Err())
	}
	n.watcher = must(n.Start(lab.Command{Args: []string{
		n.Binary, "agent", "--policy-from", n.Dir + "/ip-masq", "--status-dir", n.Dir + "/status", "--conflist", clusterConflist, "--bin-dir", n.Dir + "/installed",
		"--check-interval=1h", "--metrics-addr=" + agentMetrics,
	}}))
	n.awaitSource(fakeapi.BusyNode(clusterNodes - 1).Status.Addresses[0].Address, n.pod.V4())
	n.await("doctor's first findings, which are part of the status", n.hasFindings)
	// Any earlier, the agent would go on trying to adopt it.
	n.newcomer = n.plug(localPods)
	return n
}

// becomeGateway gives every pod a gateway by label, of which this node is a part.
func (n *clusterNode) becomeGateway() {
	check(n.Sysctl("ipv6/conf/all/forwarding", "1"))
	check(n.IP("addr add " + benchNode(0).Status.Addresses[0].Address + " dev lo"))
	check(n.WriteFile(lab.PolicyDir+"/gateway.yaml", selectedGateway))
	n.await("the node to be a gateway", func() bool { return n.rowField("gateways") == "partner" })
}

// timeAdds takes turns between a new pod's ADD and that of a node with no cluster.
func (n *clusterNode) timeAdds(b *bench, plain ourNode) (ms, ofUsual float64) {
	const rounds = 50
	n.awaitQuiet()
	var own samples
	usualAdds := &timings{}
	takeTurns(rounds, []func(){b.step(plain, usualAdd, usualAdds), func() {
		own = append(own, milliseconds(n.Plugin(n.newcomer.Call("ADD", n.network))))
		check(n.Plugin(n.newcomer.Call("DEL", n.network)).Err())
	}})
	return own.median(), own.median() / addTime(usualAdds)
}

// benchNode returns a Node whose heartbeat is now.
func benchNode(number int) *v1.Node {
	node := fakeapi.BusyNode(number)
	if number < gatewayNodes {
		node.Labels["egress"] = ""
	}
	return node
}

func (n *clusterNode) rowField(name string) any {
	value, _, _ := unstructured.NestedFieldNoCopy(n.api.Row(thisNode).Object, "status", name)
	return value
}

func (n *clusterNode) hasFindings() bool {
	var page []byte
	_ = n.Do(func() error { // the agent may not listen yet
		conn, err := net.Dial("tcp", agentMetrics)
		if err != nil {
			return err
		}
		fmt.Fprint(conn, "GET /metrics HTTP/1.0\r\n\r\n")
		page, err = io.ReadAll(conn)
		return errors.Join(err, conn.Close())
	})
	time.Sleep(time.Second) // a scrape lists all flows
	return bytes.Contains(page, []byte(`ip_masq_findings{check="doctor"`))
}

// awaitRow returns the number of writes once the status is up to date. So it proves that one would show.
func (n *clusterNode) awaitRow(pods int) int {
	var writes int
	n.await("the status", func() bool {
		writes = n.api.RowWrites()
		time.Sleep(2 * time.Second) // a change takes up to 1.5 s to show
		return n.api.RowWrites() == writes && n.rowField("policy") == "InForce" && n.rowField("pods") == float64(pods)
	})
	return writes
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
		n.api.Put(benchNode(i))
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
