package doctor

import (
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/learnt"
)

const hostsCheck = "hosts"

// HostsSurvey is the state of the learning of hosts.
type HostsSurvey struct {
	// IsListed is set if a network's policy has some.
	IsListed bool
	Askers   []inventory.Member
	Faults   []string
	Watcher  backend.WatcherState
	// Unusable is set if a container with hosts would be refused.
	Unusable error
}

// addHosts comes after addNetworks.
func (survey *Survey) addHosts(s *node.View) (err error) {
	h := &survey.Hosts
	for _, n := range survey.Networks {
		if n.Current == nil || len(n.Current.Settings.Hosts()) == 0 {
			continue
		}
		h.IsListed = true
		if name, _, err := s.Rules.Choose(n.Current.Settings); err == nil && h.Unusable == nil {
			h.Unusable = s.Hosts.Usable(name)
		}
	}
	if h.IsListed || s.Hosts.InUse() {
		h.Askers, h.Watcher = s.Hosts.Askers(survey.Live...), s.Hosts.DNS().Watcher()
		h.Faults, err = s.Hosts.Faults(survey.Live...)
	}
	return err
}

// checkHosts says nothing on a node whose policy has none.
func (e *exam) checkHosts() {
	h := e.Hosts
	if !h.IsListed && len(h.Askers) == 0 {
		return
	}
	if len(h.Faults) > 0 {
		e.add(Fault, hostsCheck, "the DNS rules differ from the records: "+words.Summary(h.Faults), e.command("sync"))
	}
	start := "systemctl restart ip-masq # or run: " + e.command("sync --watch")
	askers := count(len(h.Askers), "container")
	switch {
	case h.Unusable != nil:
		e.add(Fault, hostsCheck, h.Unusable.Error(), e.command("policy")+" # shows the entries")
	case len(h.Askers) == 0 && h.Watcher == backend.NoWatcher:
		e.add(Warning, hostsCheck, "the policy has hosts, but sync --watch is not running, so containers will not be able to look those names up", start)
	case len(h.Askers) == 0:
		e.add(OK, hostsCheck, "sync --watch is running, and no container's policy has hosts", "")
	case h.Watcher == backend.NoWatcher:
		e.add(Fault, hostsCheck, "sync --watch is not running, so "+askers+" cannot look up the names in hosts", start)
	case h.Watcher == backend.Alive:
		e.otherwise(hostsCheck, "sync --watch learns the addresses of hosts for "+askers)
	case len(h.Faults) == 0:
		e.add(Fault, hostsCheck, "sync --watch hangs, so "+askers+" cannot look up the names in hosts", start)
	}
	e.checkQueueing()
	for _, t := range e.Policies().Learnt.Status().Troubles {
		if i := slices.IndexFunc(h.Askers, func(m inventory.Member) bool { return m.Record.Key() == t.Container }); i >= 0 {
			e.checkAsker(h.Askers[i], t)
		}
	}
}

func (e *exam) checkQueueing() {
	if e.State.Queueing != backend.TargetQueue || len(e.Hosts.Askers) == 0 {
		return
	}
	e.add(Warning, hostsCheck, "the kernel lacks nft_queue, so hosts uses iptables' NFQUEUE, and nft may not load what nft list ruleset prints; save only your own tables",
		"nft list tables")
	if e.State.DNS.BridgeRules > 0 {
		e.add(Warning, hostsCheck, "without nft_queue or br_netfilter, a resolver on a container's own bridge cannot answer the names in hosts",
			"modprobe br_netfilter && sysctl -w net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1 && "+e.command("sync"))
	}
}

func (e *exam) checkAsker(m inventory.Member, t learnt.Trouble) {
	who := inventory.IdentityOf(m.Record).Qualified()
	if who == "" {
		who = names.ShortID(m.Record.ContainerID)
	}
	switch {
	case time.Since(t.Time) > time.Hour || t.Time.Before(m.Record.Added):
	case !t.Resolver.IsValid():
		e.add(Warning, hostsCheck, fmt.Sprintf("lookups by %s have failed: it has reached its limit of 4,096 addresses, each in use or within its TTL; narrow hosts, or use destinations", who),
			e.command("policy")+" # shows the entries")
	case !slices.Contains(m.Revision.Settings.Resolvers, t.Resolver):
		e.add(Warning, hostsCheck, fmt.Sprintf("%s asks %s, which is not trusted, so it learns nothing there for hosts; if you trust that resolver, add it to resolvers", who, t.Resolver),
			e.command("policy")+" # shows the files")
	}
}
