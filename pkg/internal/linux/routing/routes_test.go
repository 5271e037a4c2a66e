package routing

import (
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
)

func encoded(r route) []byte {
	header, rest := r.encode(unix.RtMsg{})
	return append(header, rest...)
}

var someRoutes = []route{
	{table: FirstTable, metric: refusalMetric, kind: unix.RTN_PROHIBIT, to: Everywhere(true)},
	{table: LastTable, metric: wayMetric, kind: unix.RTN_UNICAST, to: Everywhere(false), link: 2, via: netip.MustParseAddr("fe80::99")},
	{table: 7, kind: unix.RTN_UNICAST, to: netip.MustParsePrefix("10.1.0.0/16"), link: 3, via: netip.MustParseAddr("192.0.2.1"), onLink: true},
}

func TestARouteReadsAsItWasWritten(t *testing.T) {
	for _, r := range someRoutes {
		NewWithT(t).Expect(decodeRoute(encoded(r))).To(Equal([]route{r}))
	}
}

func FuzzDecodeRoute(f *testing.F) {
	for _, r := range someRoutes {
		f.Add(encoded(r))
		f.Add([]byte(append(attrs(encoded(r)), attrs{}.Put(unix.RTA_MULTIPATH, []byte{8, 0, 0, 0, 1, 0, 0, 0, 9, 0, 0, 0, 2, 0, 0, 0})...)))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if len(message) >= unix.SizeofRtMsg && len(decodeRoute(message)) > 1+len(message)/unix.SizeofRtNexthop {
			t.Error("more ways than the message has room for")
		}
	})
}
