package health

import (
	"context"
	"fmt"
	"time"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/tools/holder"
)

// probation keeps an address from going to and fro while the check's target is down for all.
// It ends, since the target may answer only the floating address.
const probation = time.Minute

// isElectedHolder reports whether a Lease has given this node the tunnel's address.
func (s *served) isElectedHolder() bool { return s.Elected != "" && links.IsLocal(s.Local) }

// check is connect, which a holder that has failed it goes on with from its own address.
func (s *served) check(ctx context.Context) error {
	t := s.Tunnel
	if time.Since(s.failedAsHolder) < probation {
		t.Floats = false
	}
	err := connect(ctx, t)
	if err == nil {
		s.failedAsHolder = time.Time{}
	} else if s.isElectedHolder() {
		s.failedAsHolder = time.Now()
	}
	return err
}

// candidacies gives the last round's verdict on each tunnel whose holder is elected.
func (c *checker) candidacies() (all []holder.Candidacy) {
	for _, s := range c.served {
		if s.Elected == "" {
			continue
		}
		candidacy := holder.Candidacy{Gateway: s.Gateway, Selector: s.Elected, Addresses: s.Node.To}
		if s.checkFails {
			candidacy.Unfit = fmt.Sprint("it cannot reach ", s.Check)
		}
		for _, f := range s.forwarders {
			if f.failure != nil || f.link == 0 {
				candidacy.Unfit = "it cannot forward"
			}
		}
		all = append(all, candidacy)
	}
	return all
}
