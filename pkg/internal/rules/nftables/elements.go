package nftables

import (
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// intervalElements returns a set as the kernel holds it: each start, and each
// first address after an end, if there is one.
func intervalElements(s *plan.Set) []nft.Element {
	elements := make([]nft.Element, 0, 2*len(s.Spans))
	for _, span := range s.Spans {
		elements = append(elements, nft.Element{Key: string(span.From().AsSlice())})
		if after := span.To().Next(); after.IsValid() {
			elements = append(elements, nft.Element{Key: string(after.AsSlice()), EndsInterval: true})
		}
	}
	return elements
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
