package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// outcome is how another masquerader fares against our exemptions, worst last.
type outcome int

const (
	missesContainers outcome = iota
	loses
	dependsOnLoadOrder
	winsUntilSync
	wins
)

func (o other) against(r *records.Record, addr netip.Addr) outcome {
	const ourNFTPriority = backend.SourceNATPriority - 20
	family := plan.FamilyOf(addr)
	switch {
	case !o.covers(addr):
		return missesContainers
	case r.Backend == backend.NFTables && o.Priority > ourNFTPriority:
		return loses
	case r.Backend == backend.NFTables:
		return wins
	case o.RuleSet == backend.RuleSetOf(r.Backend, family) && o.AheadOfUs:
		return winsUntilSync
	case o.RuleSet == backend.RuleSetOf(r.Backend, family):
		return loses
	case o.Priority < backend.SourceNATPriority, r.Missing(family).NETMAP:
		return wins
	case o.Priority == backend.SourceNATPriority:
		return dependsOnLoadOrder
	}
	return loses
}

// rival is the rules of one author in one table.
type rival struct {
	author, where string
	outcome       outcome
	removals      []string
}

func (e *exam) checkRivals() {
	var others []other
	for _, o := range e.Kernel.Rivals {
		others = append(others, other(o))
	}
	for _, err := range e.Kernel.Unread {
		e.add(Warning, "masqueraders", err.Error(), "")
	}
	var rivals []*rival
	for _, o := range others {
		author := o.author()
		if o.Accepts || author == portmapName {
			continue
		}
		i := slices.IndexFunc(rivals, func(r *rival) bool { return r.author == author && r.where == o.Where })
		if i < 0 {
			i, rivals = len(rivals), append(rivals, &rival{author: author, where: o.Where})
		}
		worst := missesContainers
		for _, r := range e.Live {
			for _, addr := range r.Owned() {
				worst = max(worst, o.against(r, addr))
			}
		}
		if worst > missesContainers && !slices.Contains(rivals[i].removals, o.Remove) {
			rivals[i].removals = append(rivals[i].removals, o.Remove)
		}
		rivals[i].outcome = max(rivals[i].outcome, worst)
	}
	for _, r := range rivals {
		e.reportRival(r)
	}
	e.otherwise("masqueraders", "no other rule masquerades")
	e.checkAccepts(others)
}

func (e *exam) reportRival(r *rival) {
	const check = "masqueraders"
	subject, remove := fmt.Sprintf("%s (%s) ", r.author, r.where), strings.Join(r.removals, "\n")
	advice := ". If nothing else relies on it, remove it"
	switch r.author {
	case "bridge's ipMasq":
		advice = `. Set "ipMasq": false for new containers, and for the running ones`
	case "ip-masq-agent":
		advice = ". Delete its DaemonSet, and then"
	case "flannel":
		advice = `. Run flanneld without --ip-masq, set "ipMasq": false in its delegate, and then`
	}
	switch r.outcome {
	case missesContainers:
		e.add(OK, check, subject+"covers none of our containers", "")
	case loses:
		e.add(Warning, check, subject+"also masquerades: our exemptions win, and it takes the flows that no setting names"+advice, remove)
	case dependsOnLoadOrder:
		e.add(Fault, check, subject+"is in another NAT table, and beats our exemptions whenever that was loaded after ours; backend nftables always wins"+advice, remove)
	case winsUntilSync:
		e.add(Fault, check, subject+"was put ahead of our jump, and beats our exemptions", e.command("sync"))
	case wins:
		e.add(Fault, check, subject+"beats our exemptions"+advice, remove)
	}
}

// checkAccepts finds the IPsec pattern: an ACCEPT meant to spare a tunnel's
// traffic from NAT, which ends only its own table.
func (e *exam) checkAccepts(others []other) {
	const check = "accept"
	var said []string
	for _, o := range others {
		if !o.Accepts || strings.Contains(o.Trail, " CNI-") {
			continue
		}
		destinations := []netip.Prefix{o.Destination}
		if !o.Destination.IsValid() && o.IPsec {
			destinations = ipsecDestinations()
		}
		for _, destination := range destinations {
			network := e.overridden(o, destination)
			if id := network + destination.String(); network != "" && !slices.Contains(said, id) {
				said = append(said, id)
				e.add(Warning, check, fmt.Sprintf("an ACCEPT (%s) spares %s from NAT, but network %s masquerades it all the same; exempt it here too",
					o.Where, destination, network),
					e.writePolicy(network, "exempt-"+names.Hash([]byte(destination.String()), 6)+".yaml", fmt.Sprintf("nonMasqueradeCIDRs: [%q]", destination)))
			}
		}
	}
}

// overridden returns a network whose plain masquerade undoes an ACCEPT, or "".
func (e *exam) overridden(o other, destination netip.Prefix) string {
	for _, r := range e.Live {
		p, err := e.PolicyOf(r)
		for _, addr := range r.Owned() {
			if err != nil || !destination.IsValid() || destination.Addr().Is4() != addr.Is4() || !o.covers(addr) {
				continue
			}
			d := p.Decide(r.Subject(), policy.Flow{Source: addr, Destination: netipx.PrefixLastIP(destination), Protocol: policy.TCP})
			stopped := d.Late && o.RuleSet == backend.RuleSetOf(r.Backend, plan.FamilyOf(addr))
			// What a list or an snat entry asks for is meant.
			if d.Verdict == policy.Masquerade && d.Layer == "" && !stopped {
				return r.Network
			}
		}
	}
	return ""
}

func ipsecDestinations() []netip.Prefix {
	policies, _ := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	var destinations []netip.Prefix
	for _, p := range policies {
		if p.Dir == netlink.XFRM_DIR_OUT && p.Dst != nil && len(p.Tmpls) > 0 {
			if prefix, ok := netipx.FromStdIPNet(p.Dst); ok {
				destinations = append(destinations, prefix)
			}
		}
	}
	return destinations
}
