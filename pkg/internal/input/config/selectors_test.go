package config

import (
	"encoding/json"
	"flag"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"
)

type set = map[string]string

func podWith(known Labels) Container {
	return Container{Args: set{argPodUID: "uid", argPodNamespace: "shop", argPodName: "web"}, Labels: known}
}

// seeded makes a property steady, unless -rapid.seed asks for another run.
func seeded(t *testing.T, property func(*rapid.T)) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		NewWithT(t).Expect(flag.Set("rapid.seed", "1")).To(Succeed())
		NewWithT(t).Expect(flag.Set("rapid.checks", "3000")).To(Succeed())
	}
	rapid.Check(t, property)
}

var (
	plainKeys   = rapid.SampledFrom([]string{"app", "App", "tier", "example.org/app"})
	plainValues = rapid.SampledFrom([]string{"", "a", "A", "b", "1.10", "no", "null"})
	// oddText is at the edges of the syntax, on both sides.
	oddText = rapid.OneOf(
		rapid.StringMatching(`[aZ0_./ *é\n-]{0,5}`),
		rapid.StringMatching(`[a-]{1,2}(\.[aA_-]{0,2})?/[a_]{0,2}`),
		rapid.Map(rapid.IntRange(62, 65), func(n int) string { return strings.Repeat("a", n) }),
		rapid.Map(rapid.IntRange(252, 255), func(n int) string { return strings.Repeat("a", n) + "/b" }),
	)
	someLabels = rapid.MapOf(plainKeys, plainValues)
)

func drawSelector(t *rapid.T, odd bool) metav1.LabelSelector {
	keys, values := plainKeys, plainValues
	operators := []metav1.LabelSelectorOperator{"In", "NotIn", "Exists", "DoesNotExist"}
	if odd {
		keys, values = rapid.OneOf(keys, keys, keys, oddText), rapid.OneOf(values, values, values, oddText)
	}
	s := metav1.LabelSelector{MatchLabels: rapid.MapOfN(keys, values, 0, 1).Draw(t, "matchLabels")}
	for range rapid.IntRange(0, 2).Draw(t, "expressions") {
		e := metav1.LabelSelectorRequirement{Key: keys.Draw(t, "key"), Operator: rapid.SampledFrom(operators).Draw(t, "operator")}
		broken := odd && rapid.IntRange(0, 7).Draw(t, "broken") == 5
		if strings.HasSuffix(string(e.Operator), "In") != broken {
			e.Values = rapid.SliceOfN(values, 1, 3).Draw(t, "values")
		}
		if odd && rapid.IntRange(0, 15).Draw(t, "unknown") == 9 {
			e.Operator = rapid.SampledFrom([]metav1.LabelSelectorOperator{"", "in", "Gt", "=", "In "}).Draw(t, "other")
		}
		s.MatchExpressions = append(s.MatchExpressions, e)
	}
	return s
}

// policyWith writes the selectors as JSON or as YAML.
func policyWith(t *rapid.T, selectors ...metav1.LabelSelector) string {
	var workloads []any
	for _, s := range selectors {
		workloads = append(workloads, map[string]any{"podSelector": s})
	}
	text, err := json.Marshal(map[string]any{"workloads": workloads})
	if err == nil && rapid.Bool().Draw(t, "yaml") {
		var tree any
		if err = json.Unmarshal(text, &tree); err == nil {
			text, err = yaml.Marshal(tree)
		}
	}
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return string(text)
}

func TestASelectorMeansWhatKubernetesMeans(t *testing.T) {
	outcomes := map[string]int{}
	seeded(t, func(t *rapid.T) {
		g, written := NewWithT(t), drawSelector(t, true)
		theirs, refusal := metav1.LabelSelectorAsSelector(&written)
		settings, _, err := load("{}", policyWith(t, written))
		if g.Expect(err != nil).To(Equal(refusal != nil), "ours: %v, theirs: %v", err, refusal); err != nil {
			g.Expect(err).To(And(HaveField("File", "a"), HaveField("Line", BeNumerically(">", 0))))
			outcomes["refused"]++
			return
		}
		for range 5 {
			on := someLabels.Draw(t, "labels")
			matched := settings.Workload(podWith(Labels{Pod: on})) != nil
			g.Expect(matched).To(Equal(theirs.Matches(labels.Set(on))))
			outcomes[map[bool]string{true: "matched", false: "passed over"}[matched]]++
		}
	})
	NewWithT(t).Expect(outcomes).To(And(HaveLen(3), HaveEach(BeNumerically(">", 10))))
}

func TestASelectorThatIsCalledShadowedIsSo(t *testing.T) {
	shadowed := 0
	seeded(t, func(t *rapid.T) {
		g := NewWithT(t)
		settings, _, err := load("{}", policyWith(t, drawSelector(t, false), drawSelector(t, false)))
		g.Expect(err).NotTo(HaveOccurred())
		if len(settings.Ineffective(nil)) == 0 {
			return
		}
		shadowed += len(settings.Workloads[0].Selectors[0].Requirements)
		for range 20 {
			g.Expect(settings.Workload(podWith(Labels{Pod: someLabels.Draw(t, "labels")}))).NotTo(BeIdenticalTo(&settings.Workloads[1]))
		}
	})
	NewWithT(t).Expect(shadowed).NotTo(BeZero())
}

func badSelectors() map[string]string {
	return map[string]string{
		"podSelector:":                                                    "podSelector is empty; use a label selector",
		"podSelector: app=web":                                            `podSelector is "app=web"`,
		"podSelector: {app: web}":                                         `unknown key "app" in workloads[0].podSelector; here the keys are matchLabels, matchExpressions`,
		"nodeSelector: {matchLabel: {}}":                                  "did you mean matchLabels?",
		"podSelector: {matchLabels: {app: }}":                             "matchLabels.app is empty",
		"podSelector: {matchLabels: {app: [a, b]}}":                       "several values go under matchExpressions",
		"podSelector: {matchLabels: {app: 'web-*'}}":                      "a selector has no globs",
		"podSelector: {matchLabels: {a: b, a: c}}":                        "given twice",
		"namespaceSelector: {matchLabels: {A.b/c: d}}":                    "use a label's key",
		"podSelector: {matchExpressions: [{key: a}]}":                     "needs a key and an operator",
		"podSelector: {matchExpressions: [{key: a, operator: in}]}":       "use In, NotIn, Exists or DoesNotExist",
		"podSelector: {matchExpressions: [{key: a, operator: NotIn}]}":    "NotIn and no values",
		"podSelector: {matchExpressions: {key: a, operator: In, val: b}}": `unknown key "val"`,
		"podSelectr: {}":                                                  "did you mean podSelector?",
		"match: {K8S_POD_NAME: []}":                                       "is empty",
		"match: {K8S_POD_NAME: [a, '[']}":                                 "use a glob",
		"match: {K8S_POD_NAME: [[a]]}":                                    "is a list",
	}
}

func TestABadSelectorIsAnErrorWithItsLine(t *testing.T) {
	for text, want := range badSelectors() {
		_, _, err := load("{}", "workloads:\n- randomFully: true\n  "+text+"\n")
		NewWithT(t).Expect(err).To(MatchError(And(HavePrefix("a:3: "), ContainSubstring(want))), text)
	}
}

const selecting = `workloads:
- match: {K8S_POD_NAMESPACE: [billing, "pay-*"]}
  podSelector: {matchLabels: {version: 1.10}}
- namespaceSelector: {matchLabels: {team: sales}}
  podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [batch]}]}
  allowRequests: {snatTo: 192.0.2.48/29}
- nodeSelector: {}
- match: {}
allowRequests: {nonMasqueradeCIDRs: 10.0.0.0/8}
`

func TestOnlyLabelsThatCouldDecideAreMissed(t *testing.T) {
	settings := mustLoad(t, "{}", selecting)
	in := func(namespace string, known Labels) Container {
		c := podWith(known)
		c.Args[argPodNamespace] = namespace
		return c
	}
	sales, other := set{"team": "sales"}, set{}
	for name, c := range map[string]struct {
		container Container
		line      int
		doubt     Object
	}{
		"nothing known":             {in("shop", nil), 7, Namespace},
		"the namespace fits":        {in("shop", Labels{Namespace: sales}), 7, Pod},
		"the namespace rules out":   {in("shop", Labels{Namespace: other}), 7, ""},
		"the pod rules out":         {in("shop", Labels{Pod: set{"app": "batch"}}), 7, ""},
		"a pod with no labels":      {in("shop", Labels{Namespace: sales, Pod: set{}}), 4, ""},
		"match fits":                {in("pay-eu", Labels{Namespace: other}), 7, Pod},
		"an earlier entry decides":  {in("billing", Labels{Pod: set{"version": "1.10"}}), 2, ""},
		"no pod":                    {Container{Args: set{argPodNamespace: "billing"}}, 8, ""},
		"a job that claims to be a": {Container{Args: set{argPodUID: "uid", argNomadNamespace: "prod"}}, 8, ""},
	} {
		g, choice := NewWithT(t), settings.Choose(c.container)
		g.Expect(choice.Workload.Origin.Line).To(Equal(c.line), name)
		if c.doubt == "" {
			g.Expect(choice.Doubt).To(BeNil(), name)
		} else {
			g.Expect(choice.Doubt).To(HaveField("Of", c.doubt), name)
		}
	}
}

func TestAWorkloadsAllowanceIsJoinedWithTheNetworks(t *testing.T) {
	g, settings := NewWithT(t), mustLoad(t, "{}", selecting)
	c, err := Call{}.Container("K8S_POD_UID=uid;IP_MASQ_SNAT_TO=192.0.2.50;IP_MASQ_NON_MASQUERADE_CIDRS=10.1.0.0/16")
	g.Expect(err).NotTo(HaveOccurred())
	c.Labels = Labels{Namespace: {"team": "sales"}, Pod: {}}
	g.Expect(settings.Policy(c)).To(And(HaveField("SNAT", HaveLen(1)), HaveField("Request.Keep", HaveLen(1))))
	c.Labels[Pod]["app"] = "batch"
	g.Expect(settings.Policy(c)).Error().To(MatchError(ContainSubstring("outside allowRequests.snatTo")))
	g.Expect(listed(g, "{}", selecting)).To(ContainElements(
		`workloads[0].match {K8S_POD_NAMESPACE: ["billing", "pay-*"]} (a:2)`, "workloads[0].podSelector version=1.10 (a:3)",
		"workloads[1].podSelector app notin (batch) (a:5)", "workloads[1].allowRequests.snatTo 192.0.2.48/29 (a:6)",
		"workloads[2].nodeSelector {} (a:7)", "allowRequests.nonMasqueradeCIDRs 10.0.0.0/8 (a:9)"))
}

func TestAMatchKeyThatNoRuntimeSendsGetsAWarning(t *testing.T) {
	for key, want := range map[string]string{
		"app": "looks like a label", "app.kubernetes.io/name": "looks like a label", "name": "looks like a label",
		"K8S_POD_NAMSPACE": "did you mean K8S_POD_NAMESPACE?", "namespace": "did you mean K8S_POD_NAMESPACE?",
		"POD_NAME": "did you mean K8S_POD_NAME?", "NOMAD_JOB_NAME": "NOMAD_JOB_ID", "K8S_POD_LABELS": "is not one that a runtime sends",
		"k8s_pod_name": "", "NOMAD_GROUP_NAME": "", "TEAM": "",
	} {
		g := NewWithT(t)
		_, warnings, err := load("{}", "workloads:\n- match:\n    "+key+": x")
		if g.Expect(err).NotTo(HaveOccurred()); want == "" {
			g.Expect(warnings).To(BeEmpty(), key)
		} else {
			g.Expect(warnings).To(ConsistOf(And(HaveField("Line", 3), HaveField("Message", ContainSubstring(want)))), key)
		}
	}
}

func TestAStaticPodIsToldByItsUIDOrItsAnnotation(t *testing.T) {
	const uuid = "0a1b2c3d-0000-4000-8000-0123456789ab"
	for _, c := range []struct {
		uid, source string
		static      bool
	}{{uuid, "", false}, {uuid, "api", false}, {uuid, "file", true}, {strings.ReplaceAll(uuid, "-", ""), "", true}, {"", "file", false}} {
		g := NewWithT(t)
		call, err := ParseCall([]byte(`{"runtimeConfig": {"` + annotationsCapability + `": {"` + sourceAnnotation + `": "` + c.source + `"}}}`))
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(call.Container(argPodUID+"="+c.uid)).To(HaveField("IsStaticPod()", c.static), "%+v", c)
	}
}

func FuzzSelector(f *testing.F) {
	f.Add("app.kubernetes.io/name", "In", "web", "web")
	f.Add("a", "DoesNotExist", "", "")
	f.Fuzz(func(t *testing.T, key, operator, value, has string) {
		e := metav1.LabelSelectorRequirement{Key: key, Operator: metav1.LabelSelectorOperator(operator), Values: strings.Split(value, ",")[1:]}
		written := metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{e}}
		text, _ := json.Marshal(written)
		theirs, refusal := metav1.LabelSelectorAsSelector(&written)
		settings, _, err := load(`{"workloads": [{"podSelector": ` + string(text) + "}]}")
		switch on := (set{key: has}); {
		case (err == nil) != (refusal == nil):
			t.Fatalf("ours: %v, theirs: %v", err, refusal)
		case err != nil:
			checkRefusal(t, err)
		case (settings.Workload(podWith(Labels{Pod: on})) != nil) != theirs.Matches(labels.Set(on)):
			t.Fatal("we select otherwise")
		}
	})
}
