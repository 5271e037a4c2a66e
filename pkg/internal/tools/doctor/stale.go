package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/sweep"
)

const (
	staleCheck  = "stale"
	leasesCheck = "leases"
)

func (e *exam) checkStale() {
	e.checkPorts()
	e.checkTwins()
	var dead int
	var doubts []string
	for _, f := range e.Sweep.Findings {
		if f.Removed {
			dead++
		} else {
			doubts = append(doubts, fmt.Sprintf("%s of %s: %s", f.Object, containerName(f.ContainerID), f.Reason))
		}
	}
	if dead > 0 {
		e.add(Warning, staleCheck, "dead containers have left rules or records behind ("+count(dead, "item")+"); gc --dry-run lists them", e.command("gc"))
	}
	for _, warning := range e.Sweep.Warnings {
		e.add(Warning, staleCheck, warning.Error(), e.command("gc --dry-run"))
	}
	if len(doubts) > 0 {
		e.add(OK, staleCheck, count(len(doubts), "possible leftover")+" kept, since nothing proves that the container is dead: "+words.Summary(doubts), "")
	}
	e.otherwise(staleCheck, "no rules of dead containers")
}

func containerName(id string) string { return cmp.Or(id, "an unknown container") }

// checkPorts reports each host port that two claims lead from, whoever is right.
func (e *exam) checkPorts() {
	byPort := map[uint16][]sweep.Judged{}
	var said []string
	for _, c := range e.Sweep.Claims {
		for _, first := range byPort[c.Port.Port] {
			if !first.Clashes(c.Claim) || first.Dead && c.Dead || first.Addr == c.Addr && first.Owner.ContainerID == c.Owner.ContainerID {
				continue
			}
			// Both families and protocols mostly clash alike.
			if pair := fmt.Sprint(c.Port.Port, first.Owner.ContainerID, c.Owner.ContainerID); !slices.Contains(said, pair) {
				said = append(said, pair)
				e.reportClash(first, c)
			}
		}
		if c.Port.Port != 0 {
			byPort[c.Port.Port] = append(byPort[c.Port.Port], c)
		}
	}
}

func (e *exam) reportClash(a, b sweep.Judged) {
	if b.Dead {
		a, b = b, a
	}
	if a.Dead {
		e.add(Fault, staleCheck, fmt.Sprintf("%s (%s) of dead container %s holds port %d, which a live one has too (%s)",
			a.Object, a.RuleSet, a.Owner.ContainerID, a.Port.Port, a.Reason), e.command("gc"))
		return
	}
	level := Fault
	if a.Owner.ContainerID == b.Owner.ContainerID && a.Reason+b.Reason == "" {
		level = Warning
	}
	e.add(level, staleCheck, fmt.Sprintf("port %d leads to both %s at %s and %s at %s, and neither is proven dead; stop one, or remove its rules",
		a.Port.Port, containerName(a.Owner.ContainerID), a.Addr, containerName(b.Owner.ContainerID), b.Addr),
		e.chooseOneOf([]string{a.Owner.ContainerID, b.Owner.ContainerID}))
}

// chooseOneOf leaves the commands as comments, since only the operator knows which container is unwanted.
func (e *exam) chooseOneOf(ids []string) string {
	lines := []string{e.command("gc --dry-run")}
	for _, id := range slices.Compact(ids) {
		if id != "" && !strings.ContainsAny(id, "\r\n") {
			lines = append(lines, "# "+e.command("gc --container "+words.Quote(id)))
		}
	}
	return strings.Join(lines, "\n")
}

// checkTwins reports an address that two namespaces hold, as after wiped leases.
func (e *exam) checkTwins() {
	var addrs []netip.Addr
	ids := map[netip.Addr][]string{}
	for _, c := range e.Sweep.Claims {
		if c.Holders < 2 {
			continue
		}
		if ids[c.Addr] == nil {
			addrs = append(addrs, c.Addr)
		}
		if !slices.Contains(ids[c.Addr], c.Owner.ContainerID) {
			ids[c.Addr] = append(ids[c.Addr], c.Owner.ContainerID)
		}
	}
	for _, addr := range addrs {
		e.add(Fault, staleCheck, fmt.Sprintf("more than one namespace holds %s, which is claimed by %s; restart one of those containers",
			addr, strings.Join(ids[addr], " and ")), e.chooseOneOf(ids[addr]))
	}
}

func (e *exam) checkLeases() {
	old, young := e.Leases.Old, e.Leases.Young
	message := "host-local has " + count(old+young, "lease") + " of an address that no namespace holds"
	switch {
	case e.Sweep.NoCensus != nil:
		e.add(OK, leasesCheck, "not checked: "+e.Sweep.NoCensus.Error(), "")
	case old > 0:
		e.add(Warning, leasesCheck, message+"; a range that fills up stops containers from starting", e.command("gc --leases"))
	case young > 0:
		e.add(OK, leasesCheck, message+"; after ten minutes, gc --leases can release such a lease", "")
	default:
		e.otherwise(leasesCheck, "no lease of host-local's is known to have leaked")
	}
}
