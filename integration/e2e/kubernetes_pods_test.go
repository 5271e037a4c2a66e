//go:build e2e

package e2e_test

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// kubePod is a running pod whose port 80 tells each client its address, behind
// a Service of the same name with externalTrafficPolicy: Local.
type kubePod struct {
	node        *kubeNode
	addr        string
	addr6       string // on dual-stack
	containerID string
	clusterIP   string
	nodePort    string
}

const kubeSourcePath = "/cgi-bin/source"

const kubePodTemplate = `apiVersion: v1
kind: Pod
metadata:
  name: %[1]s
  labels: {pod: %[1]s}
  annotations: {%[3]s}
spec:
  nodeSelector: {kubernetes.io/hostname: %[2]s}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  containers:
  - name: web
    image: ` + harness.Image + `
    imagePullPolicy: Never
    command:
    - sh
    - -ec
    - |
      mkdir /tmp/cgi-bin
      printf '#!/bin/sh\necho; echo $REMOTE_ADDR | tr -d [] | sed s/^::ffff://\n' >/tmp` + kubeSourcePath + `
      chmod +x /tmp` + kubeSourcePath + `
      exec httpd -f -p 80 -h /tmp
---
apiVersion: v1
kind: Service
metadata:
  name: %[1]s
spec:
  type: NodePort
  externalTrafficPolicy: Local
  selector: {pod: %[1]s}
  ports: [{port: 80}]
`

// startPods runs one pod on each node. annotations is the inside of a YAML map.
func (c *kubeCluster) startPods(name, annotations string) []kubePod {
	GinkgoHelper()
	var manifests []string
	for _, node := range c.nodes {
		manifests = append(manifests, fmt.Sprintf(kubePodTemplate, name+"-"+node.Name, node.Name, annotations))
	}
	c.apply(strings.Join(manifests, "---\n"))

	var pods []kubePod
	for _, node := range c.nodes {
		pods = append(pods, c.awaitPod(name+"-"+node.Name, node))
	}
	return pods
}

func (c *kubeCluster) awaitPod(name string, node *kubeNode) kubePod {
	GinkgoHelper()
	if _, err := c.tryKubectl("wait", "--for=condition=Ready", "--timeout=100s", "pod/"+name); err != nil {
		Fail(c.kubectl("describe", "pod", name))
	}
	facts := strings.Fields(c.kubectl("get", "pod/"+name, "service/"+name, "-o", "jsonpath="+
		"{.items[0].status.podIP} {.items[0].status.containerStatuses[0].containerID} "+
		"{.items[1].spec.clusterIP} {.items[1].spec.ports[0].nodePort} {.items[0].status.podIPs[-1].ip}"))
	Expect(facts).To(HaveLen(5))
	return kubePod{node, facts[0], facts[4], strings.TrimPrefix(facts[1], "containerd://"), facts[2], facts[3]}
}

// command runs a script in the pod. kubelet serves no exec here.
func (p kubePod) command(script string) []string { return p.exec("sh", "-c", script) }

func (p kubePod) exec(argv ...string) []string {
	return append([]string{"ctr", "--namespace=k8s.io", "tasks", "exec", "--exec-id=" + rand.Text(), p.containerID}, argv...)
}

// seenBy returns the source that one of the outside's addresses sees.
func (p kubePod) seenBy(addr string) (string, error) {
	// nc hangs up when its input ends, so it is given input that does not.
	return p.node.Try(p.command(fmt.Sprintf("nc -w 3 %s %s -e sh -c 'cat >&2' 2>&1", addr, harness.SourcePort))...)
}

// seenByPod returns the source that the pod at, or behind, addr sees.
func (p kubePod) seenByPod(addr string) (string, error) {
	return p.node.Try(p.command("timeout 3 wget -q -O - http://" + addr + kubeSourcePath)...)
}

// seesOutsideClient returns the source that the pod sees when the outside
// connects to its node port.
func (p kubePod) seesOutsideClient(outside *harness.Outside) (string, error) {
	client := http.Client{
		Transport: &http.Transport{DialContext: outside.DialContext, DisableKeepAlives: true},
		Timeout:   5 * time.Second,
	}
	response, err := client.Get("http://" + p.node.Addr + ":" + p.nodePort + kubeSourcePath)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return strings.TrimSpace(string(body)), err
}

// openStream opens one connection, never to be dialled again, over which the
// pod keeps asking for its source. The answers are the daemon's log.
func (p kubePod) openStream(addr string) *harness.Daemon {
	GinkgoHelper()
	return p.node.Start("stream-"+addr,
		p.command(fmt.Sprintf("while echo; do sleep 0.2; done | nc %s %s", addr, harness.StreamPort))...)
}

// expectStreamGoesOn waits for fresh answers, all of which must name source.
func expectStreamGoesOn(stream *harness.Daemon, source string) {
	GinkgoHelper()
	answers := func() []string { return strings.Fields(stream.Log()) }
	before := len(answers())
	Eventually(func() int { return len(answers()) }, "20s").Should(BeNumerically(">", before+1))
	Expect(answers()).To(HaveEach(source))
}
