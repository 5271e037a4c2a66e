package doctor

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
)

const (
	coverageCheck = "containers"
	// nomadName is that of bridge mode's network, and of its bridge.
	nomadName = "nomad"
)

// checkCoverage holds the census against the records.
func (e *exam) checkCoverage() {
	e.checkAddressless()
	if e.Census.Fault != nil {
		e.add(OK, coverageCheck, "not checked for containers without rules: "+e.Census.Fault.Error(), "")
		return
	}
	bare := e.findBare()
	for _, network := range slices.Sorted(maps.Keys(bare)) {
		e.reportBare(network, bare[network])
	}
	e.otherwise(coverageCheck, "ip-masq knows every container that has a veth on its networks")
}

// served returns the addresses that have a live record, or rules without one.
func (e *exam) served() map[netip.Addr]bool {
	served := map[netip.Addr]bool{}
	for _, c := range e.Sweep.Claims {
		if c.Plugin == backend.Ours && !c.Dead {
			served[c.Addr] = true
		}
	}
	for _, r := range e.Live {
		for _, addr := range r.Addrs() {
			served[addr] = true
		}
	}
	return served
}

// findBare returns, by network, the addresses that should have rules and have none.
func (e *exam) findBare() map[string][]netip.Addr {
	suspects := slices.DeleteFunc(slices.Clone(e.outsiders), func(s sender) bool { return e.networkOf(s) == "" })
	if len(suspects) == 0 {
		return nil
	}
	// A container looks the same between bridge's part of an ADD or DEL and ours.
	const settling = time.Second
	time.Sleep(settling)
	census, bare := links.Kernel{}.Census(), map[string][]netip.Addr{}
	for _, s := range suspects {
		owner, _ := e.Store().Owner(s.addr) // one that cannot be read owns nothing
		isNew := owner != nil && owner.Added.After(e.Taken)
		if len(census.Holders[s.addr]) > 0 && !isNew {
			bare[e.networkOf(s)] = append(bare[e.networkOf(s)], s.addr)
		}
	}
	return bare
}

// networkOf returns the network of an address, if that has or had our entry or the wrapper.
func (e *exam) networkOf(s sender) string {
	holds := func(subnet netip.Prefix) bool { return subnet.Contains(s.addr) }
	for _, c := range e.Conflists {
		if c.holds(s) && e.usesUs(c.Name) {
			return c.Name
		}
	}
	for _, known := range e.State.Networks {
		if slices.ContainsFunc(known.Subnets, holds) && e.usesUs(known.Name) {
			return known.Name
		}
	}
	for _, m := range e.members {
		if holds(m.subnet) && m.in == s.in {
			return m.record.Network
		}
	}
	if e.wrapperDir() != "" && s.in == nomadName {
		return nomadName
	}
	return ""
}

func (e *exam) usesUs(network string) bool {
	hasEntry := func(c ConflistSurvey) bool { return c.Name == network && c.DataDir == e.Store().Dir }
	return slices.ContainsFunc(e.Conflists, hasEntry) || e.network(network) != nil
}

func (e *exam) reportBare(network string, addrs []netip.Addr) {
	var texts []string
	for _, addr := range addrs {
		texts = append(texts, addr.String())
	}
	subject := fmt.Sprintf("no rules for %s on network %s", words.Summary(texts), network)
	list, found := e.conflistOf(network)
	wrapped := e.network(network) != nil && e.network(network).isWrapped()
	// Nomad's own network may share its name with a conflist, which then has no ipMasq.
	bridgeMode := network == nomadName && (!found || list.HasEntry && !list.IPMasq && e.haveIPMasq(addrs))
	engine, _ := names.SplitNetwork(network)
	switch {
	case engine != "":
		e.add(Fault, coverageCheck, subject+": the container started without ip-masq, or its record is gone", "ip-masq install --"+string(engine))
	case e.wrapperDir() != "" && (bridgeMode || wrapped):
		e.add(Fault, coverageCheck, subject+": Nomad does not use the wrapper. "+e.cniPathAdvice(), e.restartNomad())
	case wrapped:
		e.add(Fault, coverageCheck, subject+": the wrapper is not in its place, or not in Nomad's cni_path", e.command("install --nomad"))
	case found && bridgeMode:
		e.add(Warning, coverageCheck, subject+`: jobs with mode = "bridge" read no conflist, and only the wrapper reaches them`, e.command("install --nomad"))
	case found:
		e.add(Fault, coverageCheck, subject+": the conflist had no ip-masq entry when the container started, or its record is gone", e.command("install --conflist "+words.Quote(list.Path)))
	default:
		e.add(Fault, coverageCheck, subject+", whose conflist is in none of the usual folders; name it, or restart those containers", "# "+e.command("install --conflist FILE"))
	}
}

func (e *exam) haveIPMasq(addrs []netip.Addr) bool {
	return !slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
		return !slices.ContainsFunc(e.Sweep.Claims, func(c sweep.Judged) bool { return c.Plugin == backend.Bridge && c.Addr == addr && !c.Dead })
	})
}

// checkAddressless reports each ADD whose result named no address.
func (e *exam) checkAddressless() {
	for _, r := range e.Live {
		if len(r.Addresses) > 0 {
			continue
		}
		level, message := Warning, fmt.Sprintf("%s owns no address, so no policy applies to it: the plugin before ours reported none", r.Attachment)
		if veth, found := e.Census.Veths[int(r.HostLink.Index)]; found && !veth.Empty {
			level, message = Fault, message+", although the container has one"
		}
		e.add(level, coverageCheck, message+`. Give that plugin an "ipam" section`, e.editConflistOf(r.Network))
	}
}
