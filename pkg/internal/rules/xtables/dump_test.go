package xtables

import (
	"slices"
	"strings"
	"testing"
)

func TestCommentsStayText(t *testing.T) {
	for rule, target := range map[Rule]string{
		`-s 10.0.0.2/32 -m comment --comment "name: \"a\" id: \"b\"" -j CNI-1`: "CNI-1",
		`-m comment --comment "x -j EVIL" -j MASQUERADE --random-fully`:        "MASQUERADE",
		`-m comment --comment "x -j EVIL"`:                                     "",
		`-m comment --comment -j -g NEXT`:                                      "NEXT",
		`-j RETURN`:                                                            "RETURN",
	} {
		if got := rule.Target(); got != target {
			t.Errorf("%s: got %q, want %q", rule, got, target)
		}
	}
	got := Rule(`! -d 10.0.0.0/8 -p tcp --tcp-flags SYN,RST SYN --comment "a \"! b\""`).Options()
	want := []Option{{"!-d", "10.0.0.0/8"}, {"-p", "tcp"}, {"--tcp-flags", "SYN,RST SYN"}, {"--comment", `a "! b"`}}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestDumpKeepsTablesApart(t *testing.T) {
	dump := ParseDump("*mangle\n:A - [0:0]\n-A POSTROUTING -j A\nCOMMIT\n*nat\n:POSTROUTING ACCEPT [0:0]\n:B - [0:0]\n-A POSTROUTING -j B\nCOMMIT\n")
	if _, hasEmpty := dump.NAT["B"]; !hasEmpty || len(dump.NAT) != 2 || !slices.Equal(dump.NAT["POSTROUTING"], []Rule{"-j B"}) || len(dump.Filter) != 0 {
		t.Errorf("got %+v", dump)
	}
}

func FuzzDump(f *testing.F) {
	f.Add("*nat\n:A - [0:0]\n-A A -s 10.0.0.2/32 ! -d ::1/128 -m comment --comment \"a\\\"\" -g B\n-A \n-A A \"\\\nCOMMIT")
	f.Fuzz(func(t *testing.T, text string) {
		for _, rules := range ParseDump(text).NAT {
			for _, rule := range rules {
				if len(rule.Target()) > len(rule) || rule.Source().IsValid() && !strings.Contains(string(rule), "-s ") {
					t.Errorf("%q gives what is not in it", rule)
				}
			}
		}
	})
}
