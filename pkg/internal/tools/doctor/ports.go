package doctor

import (
	"fmt"
	"math"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/tools/flows"
)

const portsCheck = "ports"

// checkSourcePorts finds the source addresses that are running out of ports toward a server.
// From the same listing it judges the pools' answers.
func (e *exam) checkSourcePorts() {
	if len(e.members) == 0 && len(e.State.Paths.Slots()) == 0 {
		return
	}
	use, answers := flows.NewPortUse(), e.newPoolAnswers()
	err := flows.Each(e.Snapshot, func(f flows.Flow) {
		use.Count(&f)
		answers.count(&f)
	})
	if err != nil {
		e.add(OK, portsCheck, "not checked: "+err.Error(), "")
		return
	}
	e.checkPoolAnswers(answers)
	worst, all, _ := use.Shortages(e.Snapshot) // a shortage is worth telling without its holders
	for i, s := range worst {
		message := describeShortage(s)
		if others := all - len(worst); others > 0 && i == len(worst)-1 {
			message += fmt.Sprintf(". Ports are short in %s too", count(others, "other case"))
		}
		e.add(Warning, portsCheck, message, "# reuse connections, widen toPorts, or put more addresses in \"to\", with sticky: false if one client needs them\n"+
			e.command("flows "+words.Quote(s.Source.String())))
	}
	e.otherwise(portsCheck, fmt.Sprintf("no source address has used more than %d%% of its ports toward one server", percentAbove(use.Highest)))
}

func percentAbove(share float64) int { return int(math.Ceil(100 * share)) }

func describeShortage(s flows.Shortage) string {
	text := fmt.Sprintf("%s has used %d of its %d ports (%d%%) toward %s %s, so new connections may fail",
		s.Source, s.Used, s.Size, 100*s.Used/s.Size, strings.ToUpper(s.Protocol), s.Server)
	for _, h := range s.Holders {
		text += fmt.Sprintf("; %s holds %d", h, h.Ports)
		if h.Closed > 0 {
			text += fmt.Sprintf(", %d of them closed", h.Closed)
		}
	}
	return text
}
