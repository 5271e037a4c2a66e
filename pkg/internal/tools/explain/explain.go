// Package explain says what becomes of one connection, and which setting
// decides it. The decision itself is policy.Decide's.
package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// Answer is the fate of a connection.
type Answer struct {
	names.Attachment
	config.Identity
	Source      netip.Addr `json:"source"`
	Destination netip.Addr `json:"destination"`
	Port        uint16     `json:"port,omitempty"`
	Interface   string     `json:"outInterface,omitempty"`

	// Workload is the entry of workloads that the container has.
	Workload *Workload `json:"workload,omitempty"`

	Outcome
	// Otherwise is what becomes of a marked connection that no other rule takes.
	Otherwise *Outcome `json:"otherwise,omitempty"`

	// Drift names each way in which the kernel differs from the record.
	Drift []string `json:"drift"`
	Notes []string `json:"notes"`
}

// Outcome is a verdict and what led to it.
type Outcome struct {
	Verdict policy.Verdict `json:"verdict"`
	// SeenAs is the source at the far end; zero where it cannot be told.
	SeenAs netip.Addr         `json:"seenAs,omitzero"`
	Ports  []policy.PortRange `json:"sourcePorts,omitempty"`
	// Pool is set if the source is one of several. SeenAs is zero if that rotates.
	Pool policy.Pool `json:"pool,omitzero"`
	// Late is set when another program's NAT rule would come first.
	Late bool `json:"late"`
	// Gateway and Nodes are set for that verdict.
	Gateway string        `json:"gateway,omitempty"`
	Nodes   []GatewayNode `json:"gatewayNodes,omitempty"`

	Setting string `json:"setting"`
	// Host is the name by which an snat entry has the destination.
	Host string `json:"host,omitempty"`
	// Auto is set under masquerade: auto.
	Auto  bool         `json:"auto,omitempty"`
	Layer policy.Layer `json:"layer,omitempty"`
	Range netip.Prefix `json:"range,omitzero"`
	policy.Origin
}

// OwnAddress is the Setting of a connection to the node itself.
const OwnAddress = "the node's own address"

// Running explains a flow from the container that query names: by its ID or
// the start of it, its pod's or job's name, or an address. It fills in the
// flow's Source, and its OutInterface if that is empty.
func Running(n *inventory.Snapshot, query string, flow policy.Flow) (*Answer, error) {
	attachments, err := n.Find(query)
	if err != nil {
		return nil, err
	}
	var r *records.Record
	if r, flow.Source = chooseSource(attachments, query, flow.Destination); r == nil {
		return nil, fmt.Errorf("%q has no address in the family of %s", query, flow.Destination)
	}
	p, err := n.PolicyOf(r)
	if err != nil {
		return nil, err
	}
	a := decide(&p, r.Subject(), flow)
	a.Attachment, a.Identity = r.Attachment, inventory.IdentityOf(r)
	if !r.IsCurrent() {
		a.note("an earlier release made this container's rules, which may decide otherwise; ip-masq sync renews them")
	}
	if len(attachments) > 1 {
		a.note("the container has %d interfaces; name an address to choose another", len(attachments))
	}
	a.compareWithToday(n, r)
	return a, nil
}

// compareWithToday adds how the kernel and the policy files differ from r.
func (a *Answer) compareWithToday(n *inventory.Snapshot, r *records.Record) {
	drift, err := node.On(n.Host()).Drift(r)
	if a.Drift = append(a.Drift, drift...); err != nil {
		a.note("the kernel's rules could not be checked: %v", err)
	}
	rev, err := n.RevisionOf(r)
	if err != nil {
		return // Running has reported it
	}
	given := n.Policies().WithRanges(r.Container)
	a.addWorkload(rev.Settings, given)
	a.addGateway(&rev.Settings.Egress, n)
	a.addStatus(served.Judge(n.Facts(r.Network), rev.Settings), r.Container.Served || rev.Settings.AlwaysServed)
	if _, err := rev.Settings.Policy(given); err != nil {
		a.note("the container's request is no longer allowed, and is not in force: %v", err)
	}
	today, err := n.Today(r)
	switch {
	case err != nil || today.Fault != nil:
		if err == nil {
			err = today.Fault
		}
		a.note("the policy files are bad: %v", err)
	case !today.SameInput(rev):
		a.note("the policy files have changed since this container got its rules; ip-masq sync applies them")
	}
	if err == nil {
		a.compareWithCluster(n.Policies(), r, rev, today)
	}
}

// WhatIf explains a flow from a container that the network would give the address
// own. An own of full length takes the length of the network's subnet.
func WhatIf(network *conflist.Loaded, known facts.Network, own netip.Prefix, c config.Container, flow policy.Flow) (*Answer, error) {
	known.Main = network.Main
	status := served.Judge(known, network.Settings)
	c.Served, c.Given.Network = status.Served, network.Name
	c.TrustArgs()
	p, err := network.Settings.Policy(c)
	if err != nil {
		return nil, err
	}
	flow.Source = own.Addr()
	if i := slices.IndexFunc(network.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(own.Addr()) }); i >= 0 && own.IsSingleIP() {
		own = netip.PrefixFrom(own.Addr(), network.Subnets[i].Bits())
	}
	onIPTables := strings.HasPrefix(network.Settings.Backend, "iptables")
	subject := policy.Container{Addresses: []netip.Prefix{own}, Routes: network.Routes, OneOfPool: onIPTables}
	a := decide(&p, subject, flow)
	if one := a.Pool.OfContainer(subject); one.IsValid() && network.Settings.Backend == "auto" {
		a.note("on a node that has to use iptables, the container shows all servers %s", one)
	}
	a.Network, a.Identity = network.Name, c.Identity()
	a.addWorkload(network.Settings, c)
	a.addGateway(&network.Settings.Egress, nil)
	a.addStatus(status, c.Served)
	if network.Settings.HasSelectors() && !c.IsPod() {
		a.note("selectors match only pods; describe one with --pod-label, --namespace-label or --node-label")
	}
	if own.IsSingleIP() {
		a.note("the conflist has no subnet that holds %s; write the address with its length, as in %[1]s/24", own.Addr())
	}
	if network.Unread != "" {
		a.note("the cluster range, which is exempt, is not known without %s; run this on a node", network.Unread)
	}
	for _, warning := range network.Warnings {
		a.note("%s", warning)
	}
	return a, nil
}

// addStatus says which case of masquerade: auto holds.
func (a *Answer) addStatus(status served.Status, isServed bool) {
	switch {
	case status == served.Status{}:
	case status.Served == isServed:
		a.note("%s", status.Describe(a.Network))
	default:
		a.note("%s; ip-masq sync applies that to this container", status.Describe(a.Network))
	}
}

func decide(p *policy.Policy, c policy.Container, flow policy.Flow) *Answer {
	w := findWay(flow.Source, flow.Destination, flow.Mark)
	if flow.OutInterface != "" && flow.OutInterface != w.device {
		w = way{device: flow.OutInterface}
	}
	flow.OutInterface, flow.IPsec = w.device, links.ReadIPsec().Covers(flow)
	d := p.Decide(c, flow)
	switch {
	case w.local: // it never passes POSTROUTING
		d = policy.Decision{Verdict: policy.Keep, Setting: OwnAddress}
	case d.Verdict == policy.Gateway || d.Interface != "":
		w = way{device: d.Interface}
	}
	a := &Answer{
		Source: flow.Source, Destination: flow.Destination, Port: flow.Port, Interface: w.device,
		Outcome: outcomeOf(p, d, flow, w), Drift: []string{}, Notes: []string{},
	}
	if d.Otherwise != nil {
		d = *d.Otherwise
		d.Late = true
		otherwise := outcomeOf(p, d, flow, w)
		a.Otherwise = &otherwise
	}
	translated := d.Verdict == policy.Masquerade || d.Verdict == policy.FixedSource || d.Verdict == policy.Gateway
	byPort := func(s policy.SNAT) bool { return len(s.Ports) > 0 && s.Protocol == flow.Protocol }
	if translated && flow.Port == 0 && slices.ContainsFunc(p.SNAT, byPort) {
		a.note("some snat entries go by port; give the destination's")
	}
	if w == (way{}) && d.Verdict != policy.Gateway {
		a.note("this machine has no route to %s", flow.Destination)
	}
	return a
}

func outcomeOf(p *policy.Policy, d policy.Decision, flow policy.Flow, w way) Outcome {
	o := Outcome{Verdict: d.Verdict, Ports: d.Ports, Late: d.Late, Gateway: d.Gateway, Setting: d.Setting, Host: d.Host, Auto: p.Auto, Layer: d.Layer, Range: d.Range, Origin: d.Origin}
	switch d.Verdict {
	case policy.Keep:
		o.SeenAs = flow.Source
	case policy.Masquerade:
		o.SeenAs = w.masqueradeAs
	case policy.FixedSource:
		o.SeenAs, o.Pool = d.To, d.Pool
	case policy.Yield, policy.Gateway:
	}
	return o
}

func (a *Answer) note(format string, args ...any) {
	a.Notes = append(a.Notes, fmt.Sprintf(format, args...))
}
