package kube

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func TestWrongUsageSaysWhatToGive(t *testing.T) {
	t.Setenv("NODE_NAME", "")
	for line, want := range map[string]string{
		"":                               "give --node",
		"--node a --policy-namespace n":  "needs --status-dir",
		"--node a --lease-namespace a/b": "invalid --lease-namespace",
		"--node a doctor":                `unexpected argument "doctor"`,
		"--node a --startup-taint k":     "needs --status-dir",
		"--node a --status-dir /s --startup-taint k=v:NoSchedule": "give the key alone",
	} {
		_, err := parse(strings.Fields(line))
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(want)))
	}
}
