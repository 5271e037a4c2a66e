package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/routing"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

const gatewaysCheck = "gateways"

// PathSurvey is the state of the node's gateways and uplinks.
type PathSurvey struct {
	Faults []string
	// Due is set if a sync would give the node other paths, and Trouble if it could not give it all.
	Due     bool
	Trouble error
	Exits   []inventory.Exit
}

func (survey *Survey) addPaths(s *node.View) (err error) {
	p, keeper := &survey.Paths, s.Paths
	keeper.Reviews = true
	if p.Faults, err = keeper.Faults(); err != nil {
		return err
	}
	networks, err := s.Networks()
	unread, trouble := keeper.FindRole(networks, s.Conflists(), false)
	due, cannot := keeper.Due()
	isUnserved := func(rev *revisions.Revision) bool { return len(keeper.Serves(&rev.Settings.Egress)) > 0 }
	p.Due, p.Trouble = due || slices.ContainsFunc(unread, isUnserved), errors.Join(trouble, cannot)
	exits, exitsErr := survey.Exits()
	p.Exits = exits
	return errors.Join(err, exitsErr)
}

// checkGateways says nothing on a node that has none.
func (e *exam) checkGateways() {
	switch p := e.Paths; {
	case p.Trouble != nil:
		e.add(Fault, gatewaysCheck, p.Trouble.Error(), "# correct that, then: "+e.command("sync"))
	case len(p.Faults) > 0:
		e.add(Fault, gatewaysCheck, "the "+paths.Place+" differ from the policy: "+words.Summary(p.Faults), e.command("sync"))
	case p.Due:
		e.add(Warning, gatewaysCheck, "this node's part in its gateways is not what the policy and its addresses ask for", e.command("sync"))
	}
	l := e.State.Paths
	if len(l.Slots()) == 0 {
		return
	}
	for _, g := range l.Groups {
		e.checkGroup(l, g)
	}
	for _, exit := range e.Paths.Exits {
		if exit.IsServed() {
			e.checkServed(exit)
		}
	}
	for _, u := range l.Uplinks {
		e.checkUplink(u.Interface)
	}
	e.checkGatewayFilters(l)

	var good []string
	for _, t := range l.Tunnels {
		if t.IsServed() {
			good = append(good, fmt.Sprintf("it serves %s, if UDP port %d is open between %s and the senders", t.Gateway, l.Port, t.Local))
		} else {
			good = append(good, fmt.Sprintf("%s answers for %s", t.Node.Address, t.Gateway))
		}
	}
	e.otherwise(gatewaysCheck, strings.Join(append([]string{"the paths are in place"}, good...), "; "))
}

// say adds a finding that several exits may give rise to.
func (e *exam) say(level Level, message, remedy string) {
	if finding := (Finding{Level: level, Check: gatewaysCheck, Message: message, Remedy: remedy}); !slices.Contains(e.findings, finding) {
		e.findings = append(e.findings, finding)
	}
}

func (e *exam) checkGroup(l *egress.Layout, g egress.Group) {
	if len(g.Own)+len(g.Tunnels) == 0 {
		e.say(Fault, "no address of this node is in the from of the gateway "+g.Name+", so its connections are refused", "# add one there, then: "+e.command("sync"))
	}
	for _, f := range l.Families() {
		tunnels := l.Exits(g, f)
		silent := slices.DeleteFunc(slices.Clone(tunnels), func(t egress.Tunnel) bool {
			return !slices.ContainsFunc(e.Paths.Exits, func(x inventory.Exit) bool { return x.VNI == t.VNI && x.Family == f && x.State == inventory.Silent })
		})
		level, result := Warning, "the others take its connections"
		if len(silent) == len(tunnels) {
			level, result = Fault, "no other does, so its connections are dropped"
		}
		for _, t := range silent {
			e.say(level, fmt.Sprintf("%s does not answer for the gateway %s; %s. It may be down, lack this policy, or fail its check, or a firewall may be in the way", t.Node.Address, g.Name, result),
				fmt.Sprintf("# on %[1]s: ip-masq doctor\n# on %[1]s: iptables -I INPUT -p udp -s %[2]s --dport %[3]d -j ACCEPT\n# here: iptables -I INPUT -p udp -s %[1]s --dport %[3]d -j ACCEPT",
					t.Node.Address, t.Local, l.Port))
		}
		if byAddresses := "net.ipv4.fib_multipath_hash_policy"; f == plan.IPv4 && len(tunnels) > 1 && (isSetTo(1, byAddresses) || isSetTo(3, byAddresses)) {
			e.say(Warning, "the node spreads connections by more than their addresses, so a server may see one container at several of a gateway's addresses", "# "+setTo(0, byAddresses))
		}
	}
}

func (e *exam) checkServed(exit inventory.Exit) {
	if exit.State == inventory.Withheld {
		e.say(Warning, fmt.Sprintf("this node cannot reach %s, the check of the gateway %s, so senders avoid it", exit.Check, exit.Gateway), "ip route get "+exit.Check.Addr().String())
	}
	if to := exit.To(); to.IsValid() && !links.IsLocal(to) {
		e.say(Warning, fmt.Sprintf("the gateway %s sends from %s, which this node lacks; unless it is routed here, no reply comes", exit.Gateway, to), "# ip addr add "+to.String()+" dev lo")
	}
	if len(e.uplinks[exit.Family]) == 0 && len(exit.Node.To) == 0 {
		e.say(Warning, fmt.Sprintf("this node answers for IPv%d in the gateway %s, but has no such default route", exit.Family, exit.Gateway), "# give it a to of the other family alone")
	}
	if own := linkSetting("ipv4", exit.Device(), "rp_filter"); rpFilter(exit.Device()) != 1 {
		remedy := setTo(1, own)
		if isSetTo(2, "net.ipv4.conf.all.rp_filter") {
			remedy = "# keep ip-masq sync --watch running, which repairs a flush at once"
		}
		e.say(Warning, "rp_filter is not strict on "+exit.Device()+", so after a flush of netfilter's rules this gateway forwards senders' packets untranslated until they pass it over", remedy)
	}
}

// rpFilter returns the mode that counts for a link.
func rpFilter(link string) int {
	all, _ := sysctl("net.ipv4.conf.all.rp_filter")
	own, _ := sysctl(linkSetting("ipv4", link, "rp_filter"))
	return max(all, own)
}

// checkUplink is about settings of a device that is not ours to change.
func (e *exam) checkUplink(name string) {
	for _, f := range plan.Families() {
		uses := func(m member) bool {
			return plan.FamilyOf(m.addr) == f && slices.ContainsFunc(m.policy.SNAT, func(s policy.SNAT) bool { return s.Interface == name && plan.FamilyOf(s.To) == f })
		}
		if !slices.ContainsFunc(e.members, uses) {
			continue
		}
		if found, err := routing.HasDefault(name, f == plan.IPv6); !found && err == nil {
			e.say(Warning, fmt.Sprintf("%s has no IPv%d default route in any table, so snat's connections by it are refused beyond its own routes", name, f),
				fmt.Sprintf("# ip -%d route add default via ROUTER dev %s metric 2000", f, name))
		}
		byMark := linkSetting("ipv4", name, "src_valid_mark")
		if f == plan.IPv4 && rpFilter(name) == 1 && isSetTo(0, byMark) && isSetTo(0, "net.ipv4.conf.all.src_valid_mark") {
			e.say(Warning, "strict rp_filter on "+name+" drops the replies to snat's connections by it", setTo(1, byMark))
		}
	}
}

// tunnelSenders returns a connection of each kind that comes in by a tunnel or leaves by one.
func (e *exam) tunnelSenders(l *egress.Layout) (senders []sender) {
	for _, exit := range e.Paths.Exits {
		if exit.IsServed() {
			from := map[plan.Family]netip.Addr{plan.IPv4: exit.From[0].Addr(), plan.IPv6: exit.Senders6().Addr()}[exit.Family]
			senders = append(senders, e.leaving(member{sender: sender{addr: from, in: exit.Device()}}))
		}
	}
	for _, m := range onePerSubnet(slices.DeleteFunc(slices.Clone(e.members), func(m member) bool { return !paths.Uses(m.policy) })) {
		for _, exit := range e.Paths.Exits {
			if !exit.IsServed() && exit.Family == plan.FamilyOf(m.addr) {
				senders = append(senders, sender{addr: m.addr, in: m.in, out: exit.Device(), unmarked: m.unmarked})
			}
		}
		for _, u := range l.Uplinks {
			senders = append(senders, sender{addr: m.addr, in: m.in, out: u.Interface, unmarked: m.unmarked})
		}
	}
	return senders
}

// checkGatewayFilters matters most on a gateway, whose probes pass while its traffic is lost.
func (e *exam) checkGatewayFilters(l *egress.Layout) {
	const comment = "ip-masq gateways"
	flag := l.Mask.Flag()
	match := fmt.Sprintf("-m connmark --mark %#x/%#x", flag, flag)
	for _, base := range e.chainsAt(backend.Forwarding) {
		for _, s := range e.tunnelSenders(l) {
			hits, _ := s.walk(base)
			b, found := blockageIn(base, s)
			if !found || slices.ContainsFunc(hits, func(h hit) bool {
				return h.rule().Effect == backend.Accepts && (h.rule().Comment == comment || strings.Contains(h.rule().Remove, match))
			}) {
				continue
			}
			var before *backend.OtherRule
			if b.by != nil {
				before = &b.by.path[0]
			}
			remedy := "nft " + words.Quote(fmt.Sprintf("%s ct mark & %#x != 0 accept comment %q", nftPlace(base, before), flag, comment))
			if base.Command != "" {
				remedy = iptablesPlace(base, before) + " " + match + " -j ACCEPT"
			}
			chain := fmt.Sprintf("chain %s (%s)", base.Name, base.Where)
			if b.doubtful {
				e.say(OK, "not judged: "+chain+" may drop the connections that take a gateway or an interface; if it does, run "+remedy, "")
			} else {
				e.say(Warning, chain+" drops the connections that take a gateway or an interface", remedy)
			}
		}
	}
}
