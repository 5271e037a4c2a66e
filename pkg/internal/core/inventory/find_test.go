package inventory

import (
	"net/netip"
	"strings"
	"testing"

	"ip-masq/pkg/internal/store/records"
)

func TestNamingAContainer(t *testing.T) {
	digits, podID := strings.Repeat("a1", 32), strings.Repeat("b2", 32)
	var s Snapshot
	add := func(id, address string, args map[string]string) {
		r := &records.Record{Addresses: []netip.Prefix{netip.MustParsePrefix(address)}}
		r.ContainerID, r.Container.Args = id, args
		s.Records, s.Live = append(s.Records, r), append(s.Live, r)
	}
	add("team-"+digits, "10.0.0.2/24", map[string]string{"NERDCTL_CNI_DHCP_HOSTNAME": "db"})
	add(podID, "10.0.0.3/24", map[string]string{"K8S_POD_NAMESPACE": "shop", "K8S_POD_NAME": "web"})
	add("web2", "10.0.0.4/24", nil)
	add("mimic", "10.0.0.5/24", map[string]string{"K8S_POD_NAME": podID[:13]})

	const refused = "refused"
	for _, c := range []struct{ query, loosely, exactly string }{
		{"db", "team-" + digits, "team-" + digits},
		{"team/db", "team-" + digits, "team-" + digits},
		{digits[:12], "team-" + digits, "team-" + digits},
		{digits, "team-" + digits, "team-" + digits},
		{digits[:4], "team-" + digits, ""},
		{"team-" + digits[:8], "team-" + digits, ""},
		{"web", podID, podID},
		{"10.0.0.4", "web2", ""},
		{podID[:13], "mimic", refused},
		{"", refused, ""},
	} {
		loosely := refused
		if found, err := s.Find(c.query); err == nil {
			loosely = found[0].ContainerID
		}
		exactly, err := s.FindExactly(c.query)
		if err != nil {
			exactly = refused
		}
		if loosely != c.loosely || exactly != c.exactly {
			t.Errorf("%q finds %q, and exactly %q; want %q and %q", c.query, loosely, exactly, c.loosely, c.exactly)
		}
	}
}
