package main

import "strings"

// withoutTargets returns a report as docs/performance.md has it, which is
// without any column that is headed "target". The benchmark's output keeps them.
func withoutTargets(report string) string {
	var page strings.Builder
	var headings []string
	for line := range strings.Lines(report) {
		if !strings.HasPrefix(line, "|") {
			headings = nil
			page.WriteString(line)
			continue
		}
		cells := strings.Split(line, "|")
		if headings == nil {
			headings = cells
		}
		var kept []string
		for i, cell := range cells {
			if i >= len(headings) || !strings.EqualFold(strings.TrimSpace(headings[i]), "target") {
				kept = append(kept, cell)
			}
		}
		page.WriteString(strings.Join(kept, "|"))
	}
	return page.String()
}
