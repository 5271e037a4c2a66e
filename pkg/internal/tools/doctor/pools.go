package doctor

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/tools/flows"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

// poolAnswers finds the addresses of a pool that get no answer from a server which answers
// another. No trace can show that a router, or the server's own list, lacks one of them.
type poolAnswers struct {
	isPooled map[netip.Addr]bool
	byServer map[netip.AddrPort]map[netip.Addr]*trace.Answers
}

func (e *exam) newPoolAnswers() poolAnswers {
	a := poolAnswers{isPooled: map[netip.Addr]bool{}, byServer: map[netip.AddrPort]map[netip.Addr]*trace.Answers{}}
	add := func(pool policy.Pool) {
		for _, addr := range pool.Addresses {
			a.isPooled[addr] = a.isPooled[addr] || pool.IsPlural()
		}
	}
	for _, m := range e.members {
		for _, entry := range m.policy.SNAT {
			add(entry.Pool)
		}
	}
	for _, exit := range e.Paths.Exits {
		if exit.IsServed() {
			add(exit.Node.Pool(exit.Family))
		}
	}
	return a
}

func (a poolAnswers) count(f *flows.Flow) {
	const mostServers = 1024
	source, server := f.TranslatedSource.Addr(), f.TranslatedDestination
	if !a.isPooled[source] || f.Protocol != "tcp" || a.byServer[server] == nil && len(a.byServer) == mostServers {
		return
	}
	if a.byServer[server] == nil {
		a.byServer[server] = map[netip.Addr]*trace.Answers{}
	}
	answers := a.byServer[server][source]
	if answers == nil {
		answers = &trace.Answers{}
		a.byServer[server][source] = answers
	}
	if f.Answered {
		answers.Answered++
	} else {
		answers.Unanswered++
	}
}

// checkPoolAnswers names each address once, with one of the servers.
func (e *exam) checkPoolAnswers(a poolAnswers) {
	said := map[netip.Addr]bool{}
	for _, server := range slices.SortedFunc(maps.Keys(a.byServer), netip.AddrPort.Compare) {
		var answered, silent policy.Pool
		for _, addr := range slices.SortedFunc(maps.Keys(a.byServer[server]), netip.Addr.Compare) {
			if answers := a.byServer[server][addr]; answers.Answered > 0 {
				answered.Addresses = append(answered.Addresses, addr)
			} else if answers.AreMissing() && !said[addr] {
				silent.Addresses = append(silent.Addresses, addr)
			}
		}
		if answered.Addresses == nil || silent.Addresses == nil {
			continue
		}
		for _, addr := range silent.Addresses {
			said[addr] = true
		}
		e.add(Warning, snatCheck, fmt.Sprintf("%s has answered connections from %s, and none of those from %s", server, answered, silent),
			"# have each address of the pool routed to this node and allowed at the far end, or take it out\n"+e.command("flows "+silent.Addresses[0].String()))
	}
}
