package checkup

import (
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
		c := New("", time.Hour)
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
