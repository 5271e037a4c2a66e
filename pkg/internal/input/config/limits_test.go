package config

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config/document"
)

// manyRanges writes count distinct ranges, each by format.
func manyRanges(count int, format string) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, fmt.Sprintf("2001:db8:%x:%x::/64", i>>16, i&0xffff))
	}
	return text.String()
}

func TestTheMostRangesLoad(t *testing.T) {
	list := "nonMasqueradeCIDRs:\n" + manyRanges(maxRanges, "- %s # site: a, b, c\n")
	for name, text := range map[string]string{
		"YAML":      list,
		"ConfigMap": "kind: ConfigMap\ndata:\n  config: |\n" + indent(list, "    "),
		"JSON":      `{"nonMasqueradeCIDRs": [` + strings.TrimSuffix(manyRanges(maxRanges, "%q,"), ",") + "]}",
	} {
		if got := len(mustLoad(t, "{}", text).Base.Network.Keep); got != 100_000 {
			t.Errorf("%s gave %d ranges", name, got)
		}
	}
}

func TestRangesAreCountedOverAllSources(t *testing.T) {
	half := "masqueradeCIDRs: " + manyRanges(maxRanges/2, "%s,")
	_, _, err := load(`{"nonMasqueradeCIDRs": ["10.0.0.0/8"]}`, half, half)
	NewWithT(t).Expect(err).To(MatchError(ContainSubstring("more than 100000 ranges")))
}

func bombs() map[string]struct{ text, want string } {
	fill := func(unit string) string { return strings.Repeat(unit, (MaxBytes-100)/len(unit)) }
	tower := func(first, level string) string {
		text := "x0: &x0 " + first + "\n"
		for i := 1; i < 30; i++ {
			text += fmt.Sprintf("x%d: &x%d "+level+"\n", i, i, strings.Repeat(fmt.Sprintf("*x%d, ", i-1), 9))
		}
		return text
	}
	const many, ranges, aliases = "more than 300000 keys and list items", "more than 100000 ranges", "with each alias expanded"
	return map[string]struct{ text, want string }{
		"too large":             {strings.Repeat("#", MaxBytes+1), "larger than 8 MiB"},
		"one range too many":    {"masqueradeCIDRs:\n" + manyRanges(maxRanges+1, "- %s\n"), ranges},
		"words":                 {"masqueradeCIDRs: [" + strings.Repeat("reserved,", 20_000) + "]", ranges},
		"tiny items":            {"x: [" + fill("a,") + "]", many},
		"tiny keys":             {fill("a:\n"), many},
		"tiny documents":        {fill("---\n"), many},
		"items in a comment":    {`x: [" #", ` + fill("a,") + "]", many},
		"the most tiny keys":    {"x: {" + strings.Repeat("a,", document.MaxElements-10) + "\t", "not valid YAML"},
		"the most tiny pairs":   {"x: [" + strings.Repeat("a: b,", document.MaxElements/2-10) + "\t", "not valid YAML"},
		"open brackets":         {fill("["), many},
		"deep JSON":             {strings.Repeat("[", 9_000) + `"` + strings.Repeat("a", MaxBytes/2) + `"` + strings.Repeat("]", 9_000), "levels deep"},
		"deep YAML":             {strings.Repeat("- ", 20_000), "max depth"},
		"one long word":         {"masqueradeCIDRs: " + fill("a"), "invalid masqueradeCIDRs"},
		"many comments":         {fill("#\n") + "x", `the document is "x"`},
		"many tabs":             {"x: [" + fill("\t"), "not valid YAML"},
		"tabs to repair":        {"x: [" + strings.Repeat("\t", MaxBytes/4-10), "not valid YAML"},
		"nested aliases":        {tower("[10.0.0.1]", "[%s]") + "masqueradeCIDRs: *x29", "masqueradeCIDRs[0] is a list"},
		"nested merges":         {tower("{a: b}", "{<<: [%s]}") + "<<: *x29", aliases},
		"nested manifests":      {tower("{kind: Pod, data: x}", "{apiVersion: v1, kind: List, items: [%s]}") + "apiVersion: v1\nkind: List\nitems: *x29", aliases},
		"a long aliased word":   {"x: &x '10.0.0.1" + strings.Repeat(" ", 1<<20) + "'\nmasqueradeCIDRs: [" + strings.Repeat("*x,", 90_000) + "]", aliases},
		"aliased workloads":     {"x: &x {match: {}, snat: [" + strings.Repeat("{to: 192.0.2.9},", 1000) + "]}\nworkloads: [" + strings.Repeat("*x,", 90_000) + "]", aliases},
		"aliased unknown keys":  {"x: &x {match: {}, " + strings.Repeat("masqueradeCIDxyz,", 1000) + "}\nworkloads: [" + strings.Repeat("*x,", 90_000) + "]", aliases},
		"aliased wrapped files": {"x: &x {kind: ConfigMap, data: {config: ''}}\napiVersion: v1\nkind: List\nitems: [" + strings.Repeat("*x,", 200_000) + "]", aliases},
	}
}

// Allocation is counted, not time: it is the same on every run, and bounds both.
func TestBombsAreRefusedCheaply(t *testing.T) {
	for name, bomb := range bombs() {
		t.Run(name, func(t *testing.T) {
			files := []File{{Name: "a", Data: []byte(bomb.text)}}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			_, err := ParseFiles(files)
			runtime.ReadMemStats(&after)

			g := NewWithT(t)
			g.Expect(err).To(MatchError(ContainSubstring(bomb.want)))
			checkRefusal(t, err)
			g.Expect((after.TotalAlloc-before.TotalAlloc)>>20).To(BeNumerically("<", 200), "MiB allocated")
		})
	}
}
