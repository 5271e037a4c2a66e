package plan

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"testing"
)

// variations returns a copy of base for each of its fields, with only that changed.
func variations(t *testing.T, base reflect.Value) map[string]reflect.Value {
	others := []any{netip.MustParseAddr("192.0.2.9"), netip.MustParsePrefix("10.0.0.0/8"), &Set{Hash: "x"}, &Chain{Hash: "x"}, &Pool{Hash: "x"}, "x", true}
	for _, other := range others {
		if reflect.TypeOf(other) == base.Type() {
			return map[string]reflect.Value{"": reflect.ValueOf(other)}
		}
	}
	if base.CanUint() {
		return map[string]reflect.Value{"": reflect.ValueOf(1).Convert(base.Type())}
	}
	if base.Kind() != reflect.Struct {
		t.Fatalf("teach this test to vary a %s", base.Type())
	}
	all := map[string]reflect.Value{}
	for i := range base.NumField() {
		for path, field := range variations(t, base.Field(i)) {
			changed := reflect.New(base.Type()).Elem()
			changed.Field(i).Set(field)
			all["."+base.Type().Field(i).Name+path] = changed
		}
	}
	return all
}

// Two chains with one hash are one chain in the kernel, and so one policy would
// get the other's rules.
func TestEachFieldOfARuleIsInItsChainsHash(t *testing.T) {
	c := compiler{Target: Target{Network: "pods", Family: IPv4}}
	seen := map[string]string{c.chain("role", []Rule{{}}).Hash: "the zero rule"}
	for field, rule := range variations(t, reflect.ValueOf(Rule{})) {
		hash := c.chain("role", []Rule{rule.Interface().(Rule)}).Hash
		if other, taken := seen[hash]; taken {
			t.Errorf("the hash does not tell Rule%s from %s", field, other)
		}
		seen[hash] = "Rule" + field
	}
}

// A running container's CHECK looks for the very chains that its ADD made, unless its
// record names an earlier layout. A hash covers all that its chain leads to, so this pins every rule.
func TestTheOutputChangesOnlyWithTheLayout(t *testing.T) {
	const want = "2 6d3ec86979ae8f0f7773878c"
	d, digest := dice{rand.New(rand.NewPCG(5, 6))}, sha256.New()
	for range 500 {
		p := d.policy()
		target := Target{Network: "pods", Family: IPv4, Random: pick(d, true, false), SplitHooks: pick(d, true, false), KeepsOnly: d.IntN(4) == 0}
		for _, chain := range Compile(&p, pod, target, &Sets{}) {
			if chain != nil {
				fmt.Fprintln(digest, chain.Role, chain.Hash)
			}
		}
	}
	if got := fmt.Sprintf("%d %.12x", CurrentLayout, digest.Sum(nil)); got != want {
		t.Errorf("the layout and its digest are %s, not %s; raise CurrentLayout with any change to the rules", got, want)
	}
}
