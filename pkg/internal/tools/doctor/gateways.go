package doctor

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/paths"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/revisions"
)

const gatewaysCheck = "gateways"

// PathSurvey is the state of the node's gateways and uplinks.
type PathSurvey struct {
	Faults []string
	// Due is set if a sync would give the node other paths, and Trouble if it could not give it all.
	Due      bool
	Trouble  error
	Exits    []inventory.Exit
	Cautions []paths.Caution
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
	cautions, cautionsErr := keeper.Cautions()
	p.Exits, p.Cautions = exits, cautions
	return errors.Join(err, exitsErr, cautionsErr)
}

// checkGateways says nothing on a node that has none.
func (e *exam) checkGateways() {
	switch p := e.Paths; {
	case p.Trouble != nil:
		e.add(Fault, gatewaysCheck, p.Trouble.Error(), "# correct that, then: "+e.command("sync"))
	case len(p.Faults) > 0:
		e.add(Fault, gatewaysCheck, "the devices, routes or rules for gateways and interfaces differ from the policy: "+words.Summary(p.Faults), e.command("sync"))
	case p.Due:
		e.add(Warning, gatewaysCheck, "the policy or this node's addresses have changed, and its gateway set-up does not follow them yet", e.command("sync"))
	}
	e.checkHolders()
	e.checkSelections()
	l := e.State.Paths
	if len(l.Slots()) == 0 {
		return
	}
	for _, g := range l.Groups {
		e.checkGroup(l, g)
	}
	for _, u := range l.Uplinks {
		if links.Find(u.Interface) == (links.Link{}) {
			e.say(Warning, "there is no link "+u.Interface+", so the connections that snat sends by it are refused", "# bring it up, or correct the name")
		}
	}
	for _, caution := range e.Paths.Cautions {
		e.say(Warning, caution.Message, caution.Remedy)
	}
	e.checkIPVS()
	untried := e.checkPassages(l)
	for _, exit := range e.Paths.Exits {
		if exit.IsServed() {
			e.checkServed(exit)
		}
	}
	if untried != nil {
		e.say(OK, "not checked by packets: "+untried.Error(), "")
	}

	var good []string
	for _, t := range l.Tunnels {
		if role := roleIn(l, t); role != "" {
			good = append(good, role)
		}
	}
	e.otherwise(gatewaysCheck, strings.Join(append([]string{"the routes and rules are in place"}, good...), "; "))
}

// say adds a finding that several exits may give rise to.
func (e *exam) say(level Level, message, remedy string) {
	if !slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Check == gatewaysCheck && f.Message == message }) {
		e.add(level, gatewaysCheck, message, remedy)
	}
}

// prescribe is say for a remedy that would do its work twice if it were pasted twice.
func (e *exam) prescribe(level Level, message, remedy string) {
	if !slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Check == gatewaysCheck && f.Remedy == remedy }) {
		e.add(level, gatewaysCheck, message, remedy)
	}
}

func (e *exam) checkGroup(l *egress.Layout, g egress.Group) {
	if len(g.Own)+len(g.Tunnels) == 0 && !leavesFromHere(g, plan.IPv4) {
		why, remedy := e.whyNoWayOut(g.Name)
		e.say(Fault, why+", so its connections are refused", remedy)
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
			if t.Floats {
				e.saySilentHolder(l, t)
				continue
			}
			// Of the nodes that share a to, only the one that has it now answers.
			standsIn := func(other egress.Tunnel) bool {
				return len(t.Node.To) > 0 && slices.Equal(other.Node.To, t.Node.To) && e.answersIn(other, f)
			}
			if slices.ContainsFunc(tunnels, standsIn) {
				continue
			}
			e.say(level, fmt.Sprintf("%s does not answer for the gateway %s; %s. It may be down, lack this policy, fail its check or be unable to forward, or a firewall may be in the way", t.Node.Address, g.Name, result),
				fmt.Sprintf("# on %s: ip-masq doctor\n# in the network between: allow UDP port %d from %s to %[1]s, and back", t.Node.Address, l.Port, t.Local))
		}
	}
}

func (e *exam) answersIn(t egress.Tunnel, f plan.Family) bool {
	return slices.ContainsFunc(e.Paths.Exits, func(x inventory.Exit) bool { return x.VNI == t.VNI && x.Family == f && x.State == inventory.Up })
}

func (e *exam) checkServed(exit inventory.Exit) {
	if lacksShared(exit.Tunnel) {
		return
	}
	if exit.State == inventory.Withheld && exit.Check.IsValid() && !e.isBlocked[exit.VNI] {
		e.say(Warning, fmt.Sprintf("this node cannot reach %s, the check address of the gateway %s, so senders avoid it", exit.Check, exit.Gateway), "ip route get "+exit.Check.Addr().String())
	}
	if exit.Floats {
		e.checkCandidate(exit.Tunnel)
	} else {
		e.checkExitSources(exit)
	}
}

func (e *exam) checkExitSources(exit inventory.Exit) {
	lacking := exit.Node.Pool(exit.Family)
	lacking.Addresses = slices.DeleteFunc(lacking.Addresses, links.IsLocal)
	var remedies []string
	for _, to := range lacking.Addresses {
		remedies = append(remedies, "# ip addr add "+to.String()+" dev lo")
	}
	if remedies != nil {
		e.say(Warning, fmt.Sprintf("the gateway %s sends from %s, which this node lacks; unless it is routed here, no reply comes", exit.Gateway, lacking), strings.Join(remedies, "\n"))
	}
}

// checkIPVS is about what IPVS sends on, which only conntrack can tie to its container.
func (e *exam) checkIPVS() {
	const setting = "net.ipv4.vs.conntrack"
	services, _ := os.ReadFile("/proc/net/ip_vs") // it is absent without the module
	hasService := regexp.MustCompile(`(?m)^(TCP|UDP|SCTP|FWM) `).Match(services)
	if hasService && isSetTo(0, setting) && slices.ContainsFunc(e.members, func(m member) bool { return paths.Uses(m.policy) }) {
		e.say(Warning, "IPVS does not use conntrack here, so a connection to one of its Services is dropped if a gateway or an interface should take it", setTo(1, setting))
	}
}
