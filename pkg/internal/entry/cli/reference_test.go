package cli

import (
	"os"
	"regexp"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/spf13/pflag"

	"ip-masq/pkg/internal/tools/metrics"
)

func TestTheReferenceHasEveryCommandFlagAndMetric(t *testing.T) {
	g := NewWithT(t)
	page, err := os.ReadFile("../../../../docs/commands.md")
	g.Expect(err).NotTo(HaveOccurred())
	for _, cmd := range NewRoot().Commands() {
		g.Expect(strings.Contains(string(page), "`"+cmd.Name()+"`")).To(BeTrue(), cmd.Name())
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			g.Expect(strings.Contains(string(page), "`--"+flag.Name)).To(BeTrue(), "%s --%s", cmd.Name(), flag.Name)
		})
	}

	text, err := metrics.Collect(t.TempDir(), nil)
	g.Expect(err).NotTo(HaveOccurred())
	names := func(pattern, text string) (found []string) {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			found = append(found, match[1])
		}
		return found
	}
	g.Expect(names("`(ip_masq_\\w+)`", string(page))).To(Equal(names(`# TYPE (\w+)`, text)))
}
