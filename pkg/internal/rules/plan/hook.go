package plan

// Hook is a point at which a container's packets meet our rules. A new one needs
// a row in hookSpecs and in each back end's table, and a chain from Compile.
type Hook uint8

const (
	// Early comes before the node's other NAT rules. Its dispatch rules say who
	// owns an address, and those of the other hooks follow them.
	Early Hook = iota
	// Late comes after the node's other NAT rules.
	Late
	// Invalid sees packets that conntrack found invalid.
	Invalid
	// Steer sees a connection's first packet after DNAT and before routing. Only
	// nftables has it.
	Steer
	// Recall sees a steered connection's first packet after routing, which is when
	// an IPsec policy first shows. Only nftables has it.
	Recall
	// SteerLocal is Steer for what IPVS sends on, which has its destination only after
	// routing. Only nftables has it.
	SteerLocal
	// Vouch sees each packet before any other rule does. Only nftables has it.
	Vouch
	// Hooks is their number.
	Hooks
)

type hookSpec struct {
	name                       string
	optional, skipsSelfTraffic bool
}

var hookSpecs = [Hooks]hookSpec{
	Early:      {name: "early", skipsSelfTraffic: true},
	Late:       {name: "late", skipsSelfTraffic: true},
	Invalid:    {name: "invalid", optional: true},
	Steer:      {name: "steer", optional: true, skipsSelfTraffic: true},
	Recall:     {name: "recall", optional: true},
	SteerLocal: {name: "steer_local", optional: true, skipsSelfTraffic: true},
	Vouch:      {name: "vouch", optional: true},
}

func (h Hook) String() string { return hookSpecs[h].name }

// Optional reports whether a program may have no chain for the hook. Such a hook
// is in the kernel only while some container needs it.
func (h Hook) Optional() bool { return hookSpecs[h].optional }

// SkipsSelfTraffic reports whether the back end must keep packets that are
// addressed to their own source from the hook's chain. That chain is shared, and
// so cannot know the address.
func (h Hook) SkipsSelfTraffic() bool { return hookSpecs[h].skipsSelfTraffic }

// Program holds the first chain for each hook.
type Program [Hooks]*Chain

// HookSet holds some of the optional hooks, and always the others.
type HookSet uint16

// With returns the set with one more hook.
func (s HookSet) With(h Hook) HookSet {
	if h.Optional() {
		s |= 1 << h
	}
	return s
}

// Has reports whether the set holds the hook.
func (s HookSet) Has(h Hook) bool { return s.With(h) == s }

// All lists the set's hooks in order.
func (s HookSet) All() []Hook {
	var all []Hook
	for h := range Hooks {
		if s.Has(h) {
			all = append(all, h)
		}
	}
	return all
}
