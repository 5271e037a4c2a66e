package cli

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func TestTheAgentsCommandLineSaysWhereTheNodeIs(t *testing.T) {
	for line, want := range map[string][]string{
		"/ip-masq agent --host-root=/host --policy-from=/a --policy-from=/b":    {"/host", ""},
		"ip-masq --data-dir /d agent --all --host-root /node --policy-from /a":  {"/node", "/d"},
		"/ip-masq agent --default-policy=--host-root=/x --uninstall --force=no": {"/", ""},
		"/ip-masq sync --watch": nil,
		"/sbin/init agent":      nil,
	} {
		var got []string
		if hostRoot, dataDir, isAgent := agentFlags(strings.Fields(line)); isAgent {
			got = []string{hostRoot, dataDir}
		}
		NewWithT(t).Expect(got).To(Equal(want), line)
	}
}
