package nftables

import (
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// intervalElements returns a set as the kernel holds it: each start, and each
// first address after an end, if there is one.
func intervalElements(s *plan.Set) []nft.Element {
	elements := make([]nft.Element, 0, 2*len(s.Spans()))
	for _, span := range s.Spans() {
		elements = append(elements, nft.Element{Key: string(span.From().AsSlice())})
		if after := span.To().Next(); after.IsValid() {
			elements = append(elements, nft.Element{Key: string(after.AsSlice()), EndsInterval: true})
		}
	}
	return elements
}

// interval is a start and its end, which is the zero Element after the last address.
type interval [2]nft.Element

// intervalsOf pairs the elements of a set. It is false if they do not come in pairs.
func intervalsOf(elements []nft.Element) (intervals []interval, ok bool) {
	sorted := slices.SortedFunc(slices.Values(elements), func(a, b nft.Element) int { return strings.Compare(a.Key, b.Key) })
	for i, e := range sorted {
		isEnd := i%2 == 1
		if e != (nft.Element{Key: e.Key, EndsInterval: isEnd}) || e.Key == "" || i > 0 && e.Key == sorted[i-1].Key {
			return nil, false
		}
		if isEnd {
			intervals[len(intervals)-1][1] = e
		} else {
			intervals = append(intervals, interval{e})
		}
	}
	return intervals, true
}

// elementsNotIn returns the elements of those intervals that others lacks.
func elementsNotIn(intervals, others []interval) (elements []nft.Element) {
	shared := make(map[interval]bool, len(others))
	for _, other := range others {
		shared[other] = true
	}
	for _, own := range intervals {
		if !shared[own] {
			elements = append(elements, own[:]...)
		}
	}
	return slices.DeleteFunc(elements, func(e nft.Element) bool { return e.Key == "" })
}

// member is an element and the set that it belongs in.
type member struct {
	set string
	nft.Element
}

// nft refuses to load a longer comment.
const maxComment = 127

// elementsOf returns all that the table holds for one attachment alone.
func elementsOf(e *backend.Entry) []member {
	comment := string(e.Key) + " " + e.Names.Label(maxComment-names.KeyLen-1)
	var all []member
	for _, a := range e.Addresses {
		key, family := string(a.Addr.AsSlice()), plan.FamilyOf(a.Addr)
		all = append(all, member{selfName(family), nft.Element{Key: key + key}})
		for hook, chain := range a.Program {
			if chain != nil {
				all = append(all, member{mapName(plan.Hook(hook), family), nft.Element{Key: key, Chain: chainName(chain), Comment: comment}})
			}
		}
	}
	return all
}

// ownerOf reads the comment of a dispatch map's element.
func ownerOf(e nft.Element) (key names.Key, label string, ok bool) {
	first, label, _ := strings.Cut(e.Comment, " ")
	key, ok = names.ParseKey(first)
	return key, label, ok
}
