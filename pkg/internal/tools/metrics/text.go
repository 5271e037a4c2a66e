// Package metrics reports a node's figures in Prometheus' text format.
package metrics

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const gauge, counter = "gauge", "counter"

// family is one metric: its samples, by their rendered labels.
type family struct {
	name, kind, help string
	samples          map[string]float64
	escape           *strings.Replacer
}

func newFamily(name, kind, help string) *family {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	return &family{name: name, kind: kind, help: help, samples: map[string]float64{}, escape: escape}
}

func single(name, kind, help string, value uint64, labels ...string) *family {
	f := newFamily(name, kind, help)
	f.add(value, labels...)
	return f
}

// add raises the sample with these labels, given as name, value, name, value.
func (f *family) add(amount uint64, labels ...string) { f.addFraction(float64(amount), labels...) }

func (f *family) addFraction(amount float64, labels ...string) {
	var pairs []string
	for pair := range slices.Chunk(labels, 2) {
		pairs = append(pairs, pair[0]+`="`+f.escape.Replace(strings.ToValidUTF8(pair[1], "\uFFFD"))+`"`)
	}
	rendered := ""
	if len(pairs) > 0 {
		rendered = "{" + strings.Join(pairs, ",") + "}"
	}
	f.samples[rendered] += amount
}

func render(families ...*family) string {
	var text strings.Builder
	for _, f := range families {
		fmt.Fprintf(&text, "# HELP %s %s\n# TYPE %s %s\n", f.name, f.help, f.name, f.kind)
		var lines []string
		for labels, value := range f.samples {
			lines = append(lines, fmt.Sprintf("%s%s %s\n", f.name, labels, strconv.FormatFloat(value, 'f', -1, 64)))
		}
		slices.Sort(lines)
		text.WriteString(strings.Join(lines, ""))
	}
	return text.String()
}
