package routing

import (
	"slices"

	"golang.org/x/sys/unix"
)

// Our rules stand directly ahead of the first foreign rule behind the one for the local
// table. A rule that is added with no priority lands ahead of the second, whosever that
// is, so any fixed priority would be passed, or would change where others' rules land.

// Placement says where our rules stand among the others.
type Placement struct {
	// Moves is set if Apply would move them.
	Moves bool
	// Passed holds the foreign rules that have come ahead of ours, and which a move would pass again.
	Passed []Listed
	// Crowding holds those that stay ahead, since too few priorities are free before them.
	Crowding []Listed
}

// Place compares where our rules stand with where they should.
func Place() (p Placement, err error) {
	ours, others, err := Rules()
	for _, ipv6 := range []bool{false, true} {
		now, isThere := standing(ours, ipv6)
		if !isThere {
			continue
		}
		first, crowding := place(others, ipv6)
		p.Moves, p.Crowding = p.Moves || first != now, append(p.Crowding, crowding...)
		for _, r := range others {
			if r.IPv6 == ipv6 && r.Priority > first && r.Priority < now+uint32(last) {
				p.Passed = append(p.Passed, r)
			}
		}
	}
	return p, err
}

// standing returns the priority at which a family's rules begin now.
func standing(ours []Listed, ipv6 bool) (first uint32, isThere bool) {
	for _, r := range ours {
		if r.IPv6 == ipv6 && r.action == unix.FR_ACT_NOP && r.Priority >= uint32(last) {
			return r.Priority - uint32(last), true
		}
	}
	return 0, false
}

// place returns the priority at which they should begin, and the rules that there is no room to pass.
func place(others []Listed, ipv6 bool) (first uint32, crowding []Listed) {
	rules := slices.DeleteFunc(slices.Clone(others), func(r Listed) bool { return r.IPv6 != ipv6 })
	looksUp := func(table uint32) func(Listed) bool {
		return func(r Listed) bool { return r.table == table && r.Match == Match{IPv6: ipv6} }
	}
	hasRoomBefore := func(i int) bool {
		var previous uint32
		if i > 0 {
			previous = rules[i-1].Priority
		}
		return rules[i].Priority-previous > uint32(levels)
	}
	const mainPriority = 32766
	local := slices.IndexFunc(rules, looksUp(unix.RT_TABLE_LOCAL))
	for i := local + 1; i < len(rules); i++ {
		if hasRoomBefore(i) {
			return rules[i].Priority - uint32(levels), rules[local+1 : i]
		}
		if rules[i].Priority >= mainPriority {
			break
		}
	}
	// With VRFs the local table's rule is moved to just ahead of the main one's.
	for i := local; i >= 0 && local+1 < len(rules); i-- {
		if hasRoomBefore(i) {
			return rules[i].Priority - uint32(levels), nil
		}
	}
	return mainPriority - uint32(levels), rules[local+1:]
}
