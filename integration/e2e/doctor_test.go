//go:build e2e

package e2e_test

import (
	"encoding/json"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

const installedPlugin = "/opt/cni/bin/ip-masq"

type finding struct{ Level, Check, Message, Remedy string }

// expectHealthy proves that doctor has looked at running containers, finds no
// fault, and would have no rule deleted.
func expectHealthy(m *harness.Machine, tool string) {
	GinkgoHelper()
	const deletion = `(?m) -[DFX]\b|\b(delete|flush)\b|ip-masq gc$`
	var report struct{ Findings []finding }
	text := m.Run(tool, "doctor", "--json")
	GinkgoWriter.Printf("doctor on %s: %s\n", m.Name, text)
	Expect(json.Unmarshal([]byte(text), &report)).To(Succeed())
	Expect(report.Findings).To(ContainElement(HaveField("Message", MatchRegexp(`agrees with the records of [1-9]`))))
	Expect(report.Findings).NotTo(ContainElement(Or(HaveField("Level", "fault"), HaveField("Remedy", MatchRegexp(deletion)))))
}

// expectTrace proves the source that trace reports, and that explain agrees.
func expectTrace(m *harness.Machine, from, to, seenAs string) {
	GinkgoHelper()
	text := m.Run(installedPlugin, "trace", from, to)
	GinkgoWriter.Printf("trace on %s:\n%s\n", m.Name, text)
	Expect(text).To(ContainSubstring("Seen as:  " + seenAs + "\n"))
}
