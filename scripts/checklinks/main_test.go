package main

import (
	"testing"
	"testing/fstest"

	. "github.com/onsi/gomega"
)

func TestReportsOnlyBrokenLinks(t *testing.T) {
	project := fstest.MapFS{
		"README.md": {Data: []byte("# Top\n" +
			"[a](docs/old.md#no-xt_comment-yet) [b](docs/old.md#again-1) [c](#top) [d](docs) [e](https://example.com/x)\n" +
			"`[code](nowhere.md)`\n\n" +
			"| page |\n|---|\n| [f](docs/gone.md) |\n\n![g](chart.svg)\n")},
		"docs/old.md": {Data: []byte("## No `xt_comment`, yet?\n## Again\n## Again\n[h](../README.md#bottom)\n")},
	}
	NewWithT(t).Expect(check(project, []string{"README.md", "docs/old.md"})).To(HaveExactElements(
		HavePrefix(`README.md: link "docs/gone.md"`),
		HavePrefix(`README.md: link "chart.svg"`),
		Equal(`docs/old.md: link "../README.md#bottom": README.md has no such heading`),
	))
}
