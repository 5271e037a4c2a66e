package nftables

import (
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// LacksWitness reports whether the rules of a stamp's last address are gone. It is false in doubt.
func (t Table) LacksWitness(s backend.Stamp) bool {
	has, err := Ours().HasElement(t.Conn, mapName(plan.Early, plan.FamilyOf(s.Last)), string(s.Last.AsSlice()))
	return !has && err == nil
}
