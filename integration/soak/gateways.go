package main

import (
	"errors"
	"fmt"

	"ip-masq/integration/lab"
)

const gatewaySettings = `"gateways": [
	{"name": "a", "from": "10.1.1.2", "nodes": [{"address": "10.1.1.3", "to": ["192.0.2.21", "2001:db8:1::21"]}]},
	{"name": "b", "from": "10.1.1.2", "nodes": [{"address": "10.1.1.3", "to": ["192.0.2.22", "2001:db8:1::22"]}]}]`

// No long-lived container has these, so with few workers their paths come and go.
var gatewayPolicies = []*policy{
	{`{` + gatewaySettings + `, "nonMasqueradeCIDRs": ["10.240.0.0/16"], "snat": [{"gateway": "a"}]}`,
		[...]string{own, "192.0.2.21", "2001:db8:1::21", "2001:db8:1::21"}},
	{`{` + gatewaySettings + `, "snat": [{"gateway": "b", "destinations": ["10.240.0.0/16", "2001:db8:113::/48"]}, {"to": "` + lab.SecondV4 + `", "interface": "ens1"}]}`,
		[...]string{"192.0.2.22", lab.SecondV4, lab.NodeV6, "2001:db8:1::22"}},
}

// startGateway boots a node that serves both gateways, and outlasts the other's reboots.
func startGateway() (*lab.Node, error) {
	gateway, err := lab.NewNode(lab.IptablesNFT)
	if err != nil {
		return nil, err
	}
	return gateway, errors.Join(
		gateway.Sh("ip addr add 10.1.1.3 dev lo; sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1"),
		gateway.WriteFile(lab.PolicyDir+"/gateways.json", `{`+gatewaySettings+`, "allowRequests": {"gateways": ["a", "b"]}}`),
		gateway.Tool("sync").Err(),
	)
}

// joinGateway comes after each boot.
func (w *world) joinGateway() error {
	if w.gateway == nil {
		return nil
	}
	// The last boot's link goes only when the kernel has freed its namespace.
	link := fmt.Sprint("lan", w.reboots.Load())
	return errors.Join(
		w.node.Join("lan0", w.gateway.Host, link),
		w.node.IP("addr add 10.1.1.2/24 dev lan0", "route add default via 198.51.100.254 dev ens1 onlink metric 2000"),
		w.gateway.IP("route replace 10.1.1.2 dev "+link),
	)
}
