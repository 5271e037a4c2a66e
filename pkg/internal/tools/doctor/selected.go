package doctor

import (
	"fmt"
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/holding"
	"ip-masq/pkg/internal/tools/holder"
)

// checkSelections is about the gateways that go by the cluster.
func (e *exam) checkSelections() {
	cluster := e.Policies().Cluster()
	for _, n := range e.Networks {
		if n.Current == nil {
			continue
		}
		settings := &n.Current.Settings.Egress
		for _, choice := range cluster.Choices(settings) {
			e.checkChoice(choice)
		}
		if settings.AdmitsNodes() && !cluster.HasRanges() {
			e.say(Warning, "a gateway admits kubernetes-nodes, which is empty until ip-masq-kube has listed the cluster's Nodes", seeDaemonSet)
		}
		if (settings.AdmitsNodes() || len(settings.Selectors()) > 0) && !cluster.HasWriter() {
			e.say(Warning, "ip-masq-kube is not running, so the gateways do not follow the cluster's Nodes, and this node takes no floating address", seeDaemonSet)
		}
	}
}

func (e *exam) checkChoice(c facts.Choice) {
	seeNodes := "kubectl get nodes -o wide -l " + words.Quote(c.Gateway.Selector)
	switch {
	case c.Selection == nil:
		e.say(Warning, c.Trouble(), seeDaemonSet)
	case c.IsEmpty():
		e.say(Warning, c.Trouble(), "# label a Node, or correct the selector\n"+seeNodes)
	case c.IsCut():
		e.say(Warning, c.Trouble(), "# select fewer, or with no floating address give gatewayMark more bits\n"+seeNodes)
	}
	if c.Gateway.IsElected() && slices.ContainsFunc(c.Nodes(), func(n egress.Node) bool { return links.IsLocal(n.Address) }) {
		e.checkElected(c.Gateway)
	}
}

// checkElected is for a Node that stands for a floating address.
func (e *exam) checkElected(g *egress.Gateway) {
	present, err := routing.ListAddresses()
	if err == nil {
		_, err = holder.Links(present, g.Floating)
	}
	if err != nil {
		e.say(Fault, fmt.Sprintf("this node is selected for the gateway %s and cannot hold its address: %v", g.Name, err),
			"# choose a spare address of a subnet that all the selected Nodes are on")
	} else if _, err := holding.Client(e.Policies().Cluster().HolderSocket()).Posts(); err != nil {
		e.say(Warning, "no ip-masq agent looks after the floating address of the gateway "+g.Name+", so this node neither takes it nor lets it go", seeDaemonSet)
	}
}

// whyNoWayOut is for a group with no tunnel. It returns a remedy too.
func (e *exam) whyNoWayOut(gateway string) (why, remedy string) {
	for _, n := range e.Networks {
		if n.Current == nil {
			continue
		}
		settings := e.Policies().Cluster().WithNodes(&n.Current.Settings.Egress, e.State.Paths)
		if g := settings.Gateway(gateway); g != nil && len(g.Exits()) == 0 {
			return "the gateway " + gateway + " has no Node", "# label one that its nodeSelector matches"
		}
	}
	return `no address of this node is in the "from" of the gateway ` + gateway, "# add one there, then: " + e.command("sync")
}
