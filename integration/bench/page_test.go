package main

import (
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func TestThePageGetsFiguresAlone(t *testing.T) {
	g := NewWithT(t)
	var report strings.Builder
	missed := writeTargets(&report, []target{{name: "ADD", limits: [2]float64{1, 3}, measure: func(string) float64 { return 2 }}})
	report.WriteString("\nSome prose.\n\n| | Target | Figure |\n|---|--:|--:|\n| DEL | none | 4 |\n")

	g.Expect(missed).To(Equal(1))
	g.Expect(report.String()).To(ContainSubstring("≤ 1, **missed**"))
	g.Expect(withoutTargets(report.String())).To(Equal("| | nftables | iptables-nft |\n|---|--:|--:|\n| ADD | 2 | 2 |\n" +
		"\nSome prose.\n\n| | Figure |\n|---|--:|\n| DEL | 4 |\n"))
}

// This finds a report that puts its targets outside such a column.
func TestThePageHasNoTarget(t *testing.T) {
	g := NewWithT(t)
	page, err := os.ReadFile("../../docs/performance.md")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(strings.Split(string(page), "\n")).NotTo(ContainElement(MatchRegexp(`[≤≥]|\*\*missed`)))
}
