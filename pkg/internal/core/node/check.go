package node

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// Check compares the kernel with an attachment's record, and the record with
// result unless that is nil.
func (n *Node) Check(a names.Attachment, result *types100.Result) error {
	t, err := n.beginReading()
	if err != nil {
		return err
	}
	defer t.end()
	r, err := n.store.Load(a.Key())
	if err != nil {
		return fmt.Errorf("%w; its rules stay until its DEL", err)
	}
	const remedy = "restart the container"
	if r == nil {
		return types.NewError(types.ErrUnknownContainer, fmt.Sprintf("%s has no record in %s", a, n.store.Dir), remedy)
	}
	if death := r.Death(t.bootID); death != "" {
		return types.NewError(types.ErrUnknownContainer, fmt.Sprintf("%s is not live: %s", a, death), remedy)
	}
	if result != nil {
		now := records.Record{Attachment: a}
		if err := readResult(&now, result); err != nil {
			return err
		}
		sorted := func(addrs []netip.Addr) []netip.Addr {
			return slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare)
		}
		if !slices.Equal(sorted(now.Addrs()), sorted(r.Owned())) {
			return fmt.Errorf("%s has the addresses %v in prevResult, but %v in its record; %s", a, now.Addrs(), r.Owned(), remedy)
		}
	}
	faults, err := t.drift(r)
	if err != nil {
		return err
	}
	if len(faults) > 0 {
		return types.NewError(types.ErrInternal, fmt.Sprintf("the rules of %s differ from its record: %s", a, Summary(faults)), "run ip-masq sync")
	}
	return nil
}

// Summary joins the first few faults into one line.
func Summary(faults []string) string {
	const shown = 6
	if len(faults) <= shown {
		return strings.Join(faults, "; ")
	}
	return fmt.Sprintf("%s; and %d more", strings.Join(faults[:shown], "; "), len(faults)-shown)
}

// Drift names each way in which the kernel differs from a live record.
func (n *Node) Drift(r *records.Record) ([]string, error) {
	t, err := n.beginReading()
	if err != nil {
		return nil, err
	}
	defer t.end()
	return t.drift(r)
}

func (t *turn) drift(r *records.Record) ([]string, error) {
	var faults []string
	for _, place := range r.RuleSets() {
		e, err := t.entry(r, place)
		if err != nil {
			return nil, err
		}
		if e == nil {
			continue
		}
		found, err := t.diff(place, e)
		if err != nil {
			return nil, err
		}
		faults = append(faults, found...)
	}
	return faults, nil
}

func (t *turn) diff(place backend.RuleSet, e *backend.Entry) ([]string, error) {
	view, err := t.view(place)
	if err != nil {
		return nil, err
	}
	faults, err := view.Diff(*e)
	for i, fault := range faults {
		faults[i] = place.String() + ": " + fault
	}
	return faults, err
}
