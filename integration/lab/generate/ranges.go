package generate

import (
	"net/netip"

	"pgregory.net/rapid"
)

// DrawRanges returns a few ranges for another program's rules. Trips then try their edges too.
func (c *Case) DrawRanges(t *rapid.T) []netip.Prefix {
	return rapid.SliceOfN(rapid.Custom(c.drawPrefix), 0, 5).Draw(t, "another program's ranges")
}
