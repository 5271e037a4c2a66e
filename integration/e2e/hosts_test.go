//go:build e2e

package e2e_test

import (
	"fmt"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const (
	// clusterDNS is kubelet's setting. No Service has that address until expectHostsWork makes one.
	clusterDNS = "10.96.0.10"

	dnsService = `apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec: {clusterIP: ` + clusterDNS + `, ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
endpoints: [{addresses: [%s]}]
`
	// partnerLoop prints the source of each connection, or "unanswered" for a lookup that failed.
	partnerLoop = `while :; do
		address=$( (timeout 1 nslookup -type=a eu.api.partner.example.; true) 2>/dev/null | sed -n 's/^Address: \(100\..*\)/\1/p')
		if [ -z "$address" ]; then echo unanswered; else nc -w 20 $address ` + harness.SourcePort + ` -e sh -c 'cat >&2' 2>&1 || echo "$address failed"; fi
		sleep 0.05
	done`
)

// expectHostsWork names no resolver in the policy, so only the DaemonSet's pod can tell of the Service.
func (c *kubeCluster) expectHostsWork(bystanders []kubePod) {
	GinkgoHelper()
	sender, gateway := bystanders[0].node, bystanders[1].node
	c.outside.ServeZone(harness.Intranet)
	// dnsmasq runs in a pod's network, since the image has only busybox.
	resolver := bystanders[1]
	pid := gateway.Sh(`ctr --namespace=k8s.io tasks list | awk -v id="$1" '$1 == id { print $2 }'`, resolver.containerID)
	gateway.Start("dnsmasq", "nsenter", "--net=/proc/"+pid+"/ns/net", "dnsmasq", "--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=",
		"--user=root", "--log-facility=-", "--no-resolv", "--no-hosts", "--cache-size=0", "--server="+harness.Intranet)
	c.apply(fmt.Sprintf(dnsService, resolver.addr))

	const number = 9
	fixed, _ := fixedAddresses(number)
	c.setPolicy("ip-masq", "policy.yaml", fmt.Sprintf(`nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]
gateways: [{name: partner, from: 192.0.2.0/24, nodes: [%s]}]
workloads:
  - podSelector: {matchLabels: {app: partner}}
    snat: [{gateway: partner, hosts: ["*.api.partner.example"], protocol: tcp, ports: [%s]}]
`, holdFixedAddresses(c.outside, &gateway.Machine, number), harness.SourcePort))
	c.awaitMetric(gateway, fmt.Sprintf(`ip_masq_gateway_up{family="ipv4",gateway="partner",gateway_node=%q} 1`, gateway.Addr))
	Eventually(func() (string, error) {
		c.refreshAgents()
		return c.logOf(c.agentPod(sender), "agent")
	}, "2m", "1s").Should(ContainSubstring("learning the addresses of hosts"))

	c.apply(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "partner", "labels": {"app": "partner"}}, "spec": {
		"nodeName": %q, "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 0,
		"containers": [{"name": "caller", "image": %q, "imagePullPolicy": "Never", "command": ["sh", "-c", %q]}]}}`, sender.Name, harness.Image, partnerLoop))
	c.kubectl("wait", "--for=condition=Ready", "--timeout=100s", "pod/partner")
	pod := c.pods("--field-selector=metadata.name=partner")[0]
	var unanswered int
	sources := func() []string {
		log, _ := c.logOf(pod, "caller") // it has no file until its first line
		unanswered = strings.Count(log, "unanswered")
		return strings.Fields(strings.ReplaceAll(log, "unanswered", ""))
	}
	awaitMore := func(more int) {
		GinkgoHelper()
		before := len(sources())
		Eventually(func() int { return len(sources()) }, "3m", "500ms").Should(BeNumerically(">=", before+more))
	}
	awaitMore(20)
	old := c.agentPod(sender).UID
	c.kubectl("--namespace=kube-system", "rollout", "restart", "daemonset/ip-masq")
	c.awaitAgents()
	Expect(c.agentPod(sender).UID).NotTo(Equal(old))
	awaitMore(max(200-len(sources()), 50))

	all := sources()
	Expect(all).To(HaveEach(fixed))
	AddReportEntry("connections, all from the gateway; and lookups that failed", []int{len(all), unanswered})
	Expect(sender.Run(c.inAgent(sender)("ip-masq", "doctor")...)).To(MatchRegexp(`ok +hosts +sync --watch learns`))

	Expect(c.running(pod, "caller").seenBy("100.64.0.7")).To(Equal(sender.Addr), "an address that it has not learnt")
	c.kubectl("delete", "pod/partner")
}

// expectHostsHoldIn runs the specs of the six guarantees, with br_netfilter loaded from then on.
func expectHostsHoldIn(guest *harness.Guest) {
	GinkgoHelper()
	// In the background, since a busy machine may need longer than one command is given.
	guest.Sh(`modprobe br_netfilter; touch /etc/resolv.conf; echo root:x:0:0::/:/bin/sh >/etc/passwd; cd /checkout/bin
		CI=true setsid sh -c 'specs/hosts.test -ginkgo.v -ginkgo.no-color -ginkgo.silence-skips -ginkgo.fail-on-empty -ginkgo.label-filter=guarantees -hosts.brief
			echo "ended with $?"' >/tmp/hosts.log 2>&1 </dev/null &`)
	Eventually(guest.Try, "10m", "2s").WithArguments("tail", "-n", "1", "/tmp/hosts.log").Should(HavePrefix("ended with"))
	out := guest.Run("cat", "/tmp/hosts.log")
	GinkgoWriter.Println(out)
	Expect(out[strings.LastIndex(out, "\n")+1:]).To(Equal("ended with 0"))
	Expect(out).To(ContainSubstring("every resolver's replies can be queued"))
}
