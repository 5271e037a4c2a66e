package policy_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
	"ip-masq/integration/manual"
)

// policyFinder tells the manual's policies and conflists from its other code.
type policyFinder struct {
	// setting matches a line that starts with one of our keys, or that has our conflist entry.
	setting *regexp.Regexp
}

func newPolicyFinder(root string) policyFinder {
	GinkgoHelper()
	var schema struct{ Properties map[string]json.RawMessage }
	Expect(json.Unmarshal(Must(os.ReadFile(filepath.Join(root, "docs/policy.schema.json"))), &schema)).To(Succeed())
	keys := strings.Join(slices.Collect(maps.Keys(schema.Properties)), "|")
	return policyFinder{regexp.MustCompile(`(?m)(^|')[ {]*"?(` + keys + `)"?: |"type": *"ip-masq"`)}
}

var echoedPolicy = regexp.MustCompile(`(?m)^echo '(.*)' \| sudo tee /etc/cni/ip-masq\.d/\S+$`)

// policiesIn has an error for code that may be a policy, and would go unchecked.
func (f policyFinder) policiesIn(code manual.Code) (policies []string, err error) {
	rest := code.Text
	switch code.Kind {
	case "yaml", "json":
		return []string{code.Text}, nil
	case manual.Inline:
		if f.setting.MatchString(code.Text) {
			policies = append(policies, code.Text)
		}
		return policies, nil
	case "sh":
		for _, match := range echoedPolicy.FindAllStringSubmatch(code.Text, -1) {
			policies = append(policies, match[1])
		}
		rest = echoedPolicy.ReplaceAllString(code.Text, "")
	case "console", "text", "hcl", "toml", "yaml compose", "yaml kubernetes":
	default:
		return nil, fmt.Errorf("this spec does not know blocks of the kind %q", code.Kind)
	}
	if f.setting.MatchString(rest) {
		return nil, errors.New("this block seems to hold a policy; move that to a yaml block")
	}
	return policies, nil
}

var _ = Describe("The manual", func() {
	var (
		root   string
		finder policyFinder
	)
	BeforeEach(func() {
		root = Must(lab.Checkout())
		finder = newPolicyFinder(root)
	})

	It("has only policies and conflists that validate accepts", func() {
		folder := GinkgoT().TempDir()
		whole := Must(filepath.Glob(filepath.Join(root, "conflist-examples/*.conflist")))
		var excerpts []string
		for _, page := range Must(manual.Pages(root)) {
			for i, code := range Must(manual.Read(root, page)) {
				policies, err := finder.policiesIn(code)
				Expect(err).NotTo(HaveOccurred(), code.Place)
				for j, policy := range policies {
					// The name tells where a bad one is.
					file := filepath.Join(folder, fmt.Sprintf("%s#%d.%d", strings.ReplaceAll(code.Place, "/", "_"), i, j))
					Expect(os.WriteFile(file, []byte(policy), 0o600)).To(Succeed())
					if code.Kind == manual.Inline {
						excerpts = append(excerpts, file)
					} else {
						whole = append(whole, file)
					}
				}
			}
		}
		Expect(whole).To(ContainElements(HaveSuffix(".conflist"), ContainSubstring("README.md"), ContainSubstring("docs_recipes.md")))
		Expect(excerpts).NotTo(BeEmpty())

		node := NewNode(lab.Nftables)
		// A setting that is quoted alone may get a warning for what it leaves out.
		for _, args := range [][]string{append(whole, "--strict"), excerpts} {
			result := node.Tool(append([]string{"validate"}, args...)...)
			Expect(result.Code).To(BeZero(), "%s%s", result.Stdout, result.Stderr)
		}
	})

	DescribeTable("cannot hide a policy from that check",
		func(kind, text string) {
			Expect(finder.policiesIn(manual.Code{Kind: kind, Text: text})).Error().To(HaveOccurred())
		},
		Entry("in a block of no kind", "", "a: b"),
		Entry("under another spelling", "yml", "a: b"),
		Entry("as another program's YAML", "yaml kubernetes", "config:\n  snat: []"),
		Entry("as text", "text", `  {"type": "ip-masq"}`),
		Entry("in another command", "sh", "printf 'masquerade: true' >/etc/cni/ip-masq.d/a"),
	)
})
