package gateways_test

import (
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = Describe("After a split over a floating address,", OnGateways, func() {
	It("a holder that never lost it takes its open connections back, under sync --watch", Slow, func() {
		t := newTrio()
		t.moveTo(t.a)
		t.start(floatingPolicy(candidates, ""))
		Must(t.a.Start(lab.Command{Args: []string{t.a.Binary, "sync", "--watch"}}))
		open := openConnections{}
		open.add(hold(t.jobs[0], lab.TCP)...)

		t.holder = nil // it keeps the address
		t.moveTo(t.b)
		open.expectUnchanged()
		open.expectUnchanged()

		t.release()
		Expect(t.Router.IP("route replace "+floatingV4+" via "+t.a.Name, "route replace "+floatingV6+" via 2001:db8:2:2::2")).To(Succeed())
		for conn, first := range open {
			Expect(conn.AskWithin(2 * time.Minute)).To(Equal(first))
		}
	})
})
