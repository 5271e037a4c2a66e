package inventory

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/nerdctl"
	"ip-masq/pkg/internal/store/records"
)

// IdentityOf returns a container as people know it: its pod, its job, or its name in nerdctl.
func IdentityOf(r *records.Record) config.Identity {
	if id := r.Container.Identity(); id != (config.Identity{}) {
		return id
	}
	return nerdctl.Identity(r.ContainerID, r.Container)
}

// Fit is how closely a query names a container. A closer fit hides the looser
// ones, so that "web" finds web beside web2.
type Fit int

// From loosest to closest.
const (
	NoFit Fit = iota
	StartOfID
	ByName
	WholeID
	ByAddress
)

// FitOf compares a query with a container's ID and names.
func FitOf(query, containerID string, id config.Identity) Fit {
	_, digits, _ := names.SplitNerdctlID(containerID)
	switch {
	case query == "":
		return NoFit
	case query == containerID:
		return WholeID
	case query == id.Name || query == id.Qualified():
		return ByName
	case strings.HasPrefix(containerID, query) || strings.HasPrefix(digits, query):
		return StartOfID
	}
	return NoFit
}

// Closest returns the records that fit a query best, and how well. They may be
// several containers': a job's allocations share its name.
func Closest(all []*records.Record, query string) (found []*records.Record, best Fit) {
	addr, _ := netip.ParseAddr(query)
	for _, r := range all {
		fit := FitOf(query, r.ContainerID, IdentityOf(r))
		if slices.Contains(r.Owned(), addr) {
			fit = ByAddress
		}
		if fit > best {
			found, best = nil, fit
		}
		if fit == best && fit != NoFit {
			found = append(found, r)
		}
	}
	return found, best
}

// Find returns the attachments of the one running container that query names:
// by an address, its ID or the start of it, or its name.
func (s *Snapshot) Find(query string) ([]*records.Record, error) {
	found, _ := Closest(s.Live, query)
	if len(found) == 0 {
		return nil, fmt.Errorf("no running container has the ID, name or address %q; see ip-masq list", query)
	}
	if err := oneContainer(found, query, "an ID or an address"); err != nil {
		return nil, err
	}
	return found, nil
}

// FindExactly is for a command that removes. It returns the whole ID of the
// container, dead or alive, that has this name or short ID, or "" if none has.
// No fit hides another, and an address, which changes hands, fits nothing.
func (s *Snapshot) FindExactly(query string) (containerID string, err error) {
	const shortestID = 12
	isShortID := len(query) >= shortestID && strings.Trim(query, "0123456789abcdef") == ""
	var found []*records.Record
	for _, r := range s.Records {
		if fit := FitOf(query, r.ContainerID, IdentityOf(r)); fit > StartOfID || fit == StartOfID && isShortID {
			found = append(found, r)
		}
	}
	if err := oneContainer(found, query, "the whole ID"); err != nil || len(found) == 0 {
		return "", err
	}
	return found[0].ContainerID, nil
}

func oneContainer(found []*records.Record, query, remedy string) error {
	var ids []string
	for _, r := range found {
		ids = append(ids, strconv.Quote(r.ContainerID))
	}
	slices.Sort(ids)
	if ids = slices.Compact(ids); len(ids) > 1 {
		return fmt.Errorf("%q fits %d containers: %s; give %s", query, len(ids), words.Summary(ids), remedy)
	}
	return nil
}
