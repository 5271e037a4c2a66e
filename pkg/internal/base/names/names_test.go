package names

import (
	"strings"
	"testing"
)

func TestKeyIsStable(t *testing.T) {
	key := Attachment{"pods", "web", "eth0"}.Key()
	if key != "asocq7oyhio4xr425pk2" || !key.In("pods") || key.In("pods2") {
		t.Errorf("got %s", key)
	}
}

func TestALabelCutShortNamesNobody(t *testing.T) {
	a := Attachment{"pods", "web", "eth10"}
	if got := ParseLabel(a.Label(len("web net=pods if=eth1")), a.Key()); got != (Attachment{}) {
		t.Errorf("got %+v", got)
	}
}

func FuzzLabel(f *testing.F) {
	f.Add("pods", "default-web", "eth0")
	f.Add("a\" -j ACCEPT\n", "../x net=y", `if=\%`)
	f.Fuzz(func(t *testing.T, network, id, ifName string) {
		a := Attachment{network, id, ifName}
		label := a.Label(1 << 30)
		if _, ok := ParseKey(string(a.Key())); !ok || strings.ContainsAny(label, "\"'\\\n\x00/") || ParseLabel(label, a.Key()) != a {
			t.Errorf("%+v has key %q and label %q", a, a.Key(), label)
		}
	})
}
