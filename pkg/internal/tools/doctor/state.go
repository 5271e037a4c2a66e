package doctor

import (
	"errors"
	"fmt"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

const (
	policyCheck = "policy"
	driftCheck  = "drift"
)

func (e *exam) checkPolicies() {
	for _, n := range e.Networks {
		if n.Fault != nil {
			var at policy.Origin
			if bad, ok := errors.AsType[*config.Error](n.Fault); ok {
				at = bad.Origin
			}
			e.add(Fault, policyCheck, fmt.Sprintf("network %s stays on its last good policy: %v", n.Name, n.Fault), e.edit(n.Name, at))
		} else {
			for _, warning := range n.Current.Warnings {
				e.add(Warning, policyCheck, fmt.Sprintf("network %s: %s", n.Name, warning), e.edit(n.Name, warning.Origin))
			}
		}
		if n.Outdated > 0 {
			e.add(Warning, policyCheck, fmt.Sprintf("network %s has %s on an older policy than its files give", n.Name, count(n.Outdated, "container")), e.command("sync"))
		}
	}
	e.otherwise(policyCheck, "the files of "+count(len(e.Networks), "network")+" are good and in force")
}

func (e *exam) checkDrift() {
	for _, place := range backend.RuleSets() {
		if drift := e.Drifts[place]; len(drift) > 0 {
			e.add(Fault, driftCheck, fmt.Sprintf("%s differs from the records: %s", place, words.Summary(drift)), e.command("sync"))
		}
	}
	for _, u := range e.Unreadable {
		if errors.Is(u.Err, records.ErrCorrupt) {
			e.add(Warning, driftCheck, fmt.Sprintf("%v; the container keeps its rules, but sync cannot update them until it restarts", u.Err),
				"rm "+words.Quote(e.Store().Path(u.Key)))
		} else {
			e.add(OK, driftCheck, "not checked: "+u.Err.Error(), "")
		}
	}
	e.otherwise(driftCheck, "the kernel agrees with the records of "+count(len(e.Live), "attachment"))
}
