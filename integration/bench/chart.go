package main

import (
	"fmt"
	"strings"
)

// chart draws the median ADD as bars, on one scale that starts at zero.
func (r *results) chart() string {
	const width, left, barSpace, row = 720, 190, 460, 20
	all := r.series()
	colours := []string{"#0b6e4f", "#55a88b", "#8a8f98", "#b9bdc4"}
	var longest float64
	for _, s := range all {
		for _, t := range s.bySize {
			longest = max(longest, addTime(t))
		}
	}
	var body strings.Builder
	y := 28
	fmt.Fprintf(&body, `<text x="12" y="%d" font-size="15" font-weight="bold">Time added to a container's start (median ADD)</text>`+"\n", y)
	for i, others := range sizes {
		y += row + row/2
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">Other containers: %d</text>`+"\n", y, others)
		for j, s := range all {
			y += row
			value := addTime(s.bySize[i])
			length := max(value, 0) / longest * barSpace
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y, s.name)
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.1f" height="14" fill="%s"/>`, left, y-12, length, colours[j])
			fmt.Fprintf(&body, `<text x="%.1f" y="%d">%.1f ms</text>`+"\n", left+length+6, y, value)
		}
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1b1f24">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, width, y+row, body.String())
}
