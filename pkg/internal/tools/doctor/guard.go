package doctor

import (
	"fmt"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/node"
)

// GuardSurvey is the state of guardAddresses.
type GuardSurvey struct {
	// IsOn is set if the kernel has been given something to guard.
	IsOn   bool
	Faults []string
	// Unguarded counts the attachments that should be guarded and are not. Lack is
	// why, if that is the kernel.
	Unguarded int
	Lack      string
}

func (survey *Survey) addGuard(s *node.View) error {
	faults, err := s.Guard.Faults(survey.Live...)
	survey.Guard = GuardSurvey{
		IsOn: s.State.Guard.Inet != 0 && err == nil, Faults: faults,
		Unguarded: len(s.Guard.Unguarded(survey.Live)), Lack: s.State.Guard.Lack,
	}
	return err
}

// checkGuard says nothing on a node with nothing to guard.
func (e *exam) checkGuard() {
	const check = "guard"
	g := e.Guard
	if len(g.Faults) > 0 {
		e.add(Fault, check, "the address guard differs from the records: "+words.Summary(g.Faults), e.command("sync"))
	}
	exposed := fmt.Sprintf("guardAddresses does not cover %s, so one container can send another's address or an snat address", count(g.Unguarded, "attachment"))
	switch {
	case g.Unguarded > 0 && g.Lack != "":
		e.add(Warning, check, exposed+": the kernel lacks "+g.Lack+`. Install that, or set "guardAddresses": false`, e.command("sync"))
	case g.Unguarded > 0:
		e.add(Warning, check, exposed+"; a sync turns it on for the containers that an earlier release started", e.command("sync"))
	case g.IsOn:
		e.otherwise(check, "guardAddresses is on, and the kernel agrees with the records")
	}
}
