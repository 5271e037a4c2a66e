package agent

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/nodestatus"
	"ip-masq/pkg/internal/tools/doctor"
)

func TestATroubleIsTheSameWhileItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewWithT(t)
		var tr troubles
		after := func(check, message string) []nodestatus.Trouble {
			time.Sleep(time.Second)
			return tr.list([]doctor.Finding{{Level: doctor.Warning, Check: "stale"}, {Level: doctor.Fault, Check: check, Message: message}})
		}
		first := after("flows", "2 flows")
		g.Expect(first).To(ConsistOf(And(HaveField("Reason", nodestatus.DoctorFault), HaveField("Message", "flows: 2 flows"))))
		g.Expect(after("flows", "3 flows")).To(Equal(first))

		g.Expect(after("policy", "one bad edit")).To(ConsistOf(HaveField("Reason", nodestatus.BadPolicy)))
		g.Expect(after("policy", "another")).To(ConsistOf(HaveField("Message", "another")))
		g.Expect(after("flows", "2 flows")).To(ConsistOf(HaveField("Since", BeTemporally(">", first[0].Since))))
	})
}

func TestANewNodeMayWaitForItsConflistButNotForAGoodPolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewWithT(t)
		var tr troubles
		tr.setFailure(fmt.Errorf("not installing: %w", &config.Error{Message: "bad"}))
		g.Expect(tr.list(nil)).To(ConsistOf(HaveField("Reason", nodestatus.BadPolicy)))
		tr.setFailure(errors.New("no conflist"))
		g.Expect(tr.list(nil)).To(BeEmpty())
		time.Sleep(installPatience + time.Second)
		g.Expect(tr.list(nil)).To(ConsistOf(HaveField("Message", "agent: no conflist")))
	})
}

func TestOnlyOneConflistEditedAgainAndAgainIsTrouble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewWithT(t)
		var tr troubles
		for _, file := range []string{"a", "b", "c", "d", "a", "a"} {
			tr.edits = append(tr.edits, occurrence{file, time.Now()})
		}
		g.Expect(tr.list(nil)).To(BeEmpty())
		tr.edits = append(tr.edits, occurrence{"a", time.Now()})
		g.Expect(tr.list(nil)).To(ConsistOf(HaveField("Reason", nodestatus.ConflistRewritten)))
		time.Sleep(memory + time.Second)
		tr.forgetOld()
		g.Expect(tr.list(nil)).To(BeEmpty())
	})
}
