package install

import (
	"fmt"
	"slices"
	"strings"
)

// unifiedDiff shows an edit as one hunk, which is all that ours ever need.
func unifiedDiff(oldName, oldText, newName, newText string) string {
	const context = 3
	before, after := slices.Collect(strings.Lines(oldText)), slices.Collect(strings.Lines(newText))
	shorter := min(len(before), len(after))
	head, tail := 0, 0
	for head < shorter && before[head] == after[head] {
		head++
	}
	for head+tail < shorter && before[len(before)-1-tail] == after[len(after)-1-tail] {
		tail++
	}
	start, hidden := max(0, head-context), max(0, tail-context)

	var diff strings.Builder
	fmt.Fprintf(&diff, "--- %s\n+++ %s\n@@ -%d,%d +%d,%d @@\n",
		oldName, newName, start+1, len(before)-hidden-start, start+1, len(after)-hidden-start)
	show := func(mark string, lines []string) {
		for _, line := range lines {
			diff.WriteString(mark + line)
			if !strings.HasSuffix(line, "\n") {
				diff.WriteString("\n\\ No newline at end of file\n")
			}
		}
	}
	show(" ", before[start:head])
	show("-", before[head:len(before)-tail])
	show("+", after[head:len(after)-tail])
	show(" ", before[len(before)-tail:len(before)-hidden])
	return diff.String()
}
