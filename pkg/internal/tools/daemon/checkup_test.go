package daemon

import (
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/tools/doctor"
)

func TestOnlyAFaultThatLastsIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewWithT(t)
		var faulty atomic.Bool
		c := NewCheckup(nil, time.Hour)
		c.examine = func() []doctor.Finding {
			if faulty.Load() {
				return []doctor.Finding{{Level: doctor.Fault, Check: "drift"}}
			}
			return []doctor.Finding{{Level: doctor.OK, Check: "drift"}}
		}
		faulty.Store(true)
		go c.Run(t.Context())
		time.Sleep(2 * settleAfter)
		g.Expect(c.Findings()).To(BeEmpty())
		faulty.Store(false)
		time.Sleep(confirmAfter)
		g.Expect(c.Findings()).To(ConsistOf(HaveField("Level", doctor.OK)))

		faulty.Store(true)
		c.Soon()
		time.Sleep(2 * confirmAfter)
		g.Expect(c.Findings()).To(ConsistOf(HaveField("Level", doctor.Fault)))

		faulty.Store(false)
		time.Sleep(time.Hour)
		g.Expect(c.Findings()).To(ConsistOf(HaveField("Level", doctor.OK)))
	})
}

// published runs a checkup that has these examinations, the last for ever, and
// returns the faults that it shows in turn.
func published(t *testing.T, examinations ...[]doctor.Finding) (faults [][]string) {
	synctest.Test(t, func(t *testing.T) {
		c := NewCheckup(nil, time.Minute)
		c.examine = func() []doctor.Finding {
			next := examinations[0]
			examinations = examinations[min(1, len(examinations)-1):]
			return slices.Clone(next)
		}
		go c.Run(t.Context())
		for range time.Hour / settleAfter {
			time.Sleep(settleAfter / 2)
			now := []string{}
			for _, f := range c.Findings() {
				if f.Level == doctor.Fault {
					now = append(now, f.Check)
				}
			}
			if len(faults) == 0 || !slices.Equal(now, faults[len(faults)-1]) {
				faults = append(faults, now)
			}
		}
	})
	return faults
}

func faulty(checks ...string) []doctor.Finding {
	findings := []doctor.Finding{{Level: doctor.OK, Check: "forwarding"}}
	for _, check := range checks {
		findings = append(findings, doctor.Finding{Level: doctor.Fault, Check: check})
	}
	return findings
}

func TestAFaultThatOnlyTheSecondLookSeesMustLastToo(t *testing.T) {
	g := NewWithT(t)
	g.Expect(published(t, faulty("drift"), faulty("coverage"), faulty())).To(Equal([][]string{{}}))
	g.Expect(published(t, faulty("drift"), faulty("coverage"))).To(Equal([][]string{{}, {"coverage"}}))
}

func TestALastingFaultOutlivesAFailedExamination(t *testing.T) {
	failed := []doctor.Finding{{Level: doctor.Fault, Check: ownCheck}}
	NewWithT(t).Expect(published(t, faulty("drift"), faulty("drift"), failed, failed, faulty("drift"))).
		To(Equal([][]string{{}, {"drift"}, {"drift", ownCheck}, {"drift"}}))
}

func TestAFaultOfAPodInMidStartIsLeftOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, began := NewWithT(t), time.Now()
		c := NewCheckup(nil, time.Minute)
		c.examine = func() []doctor.Finding {
			return append(faulty(), doctor.Finding{Level: doctor.Fault, Check: "names", Since: began})
		}
		go c.Run(t.Context())
		time.Sleep(startTime - time.Second)
		g.Expect(c.Findings()).To(Equal(faulty()))
		time.Sleep(2 * time.Minute)
		g.Expect(c.Findings()).To(ContainElement(HaveField("Check", "names")))
	})
}
