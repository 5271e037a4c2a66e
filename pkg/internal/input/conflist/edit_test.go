package conflist

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	. "github.com/onsi/gomega"

	"ip-masq/pkg/internal/input/config"
)

const shippedEntry = `{"type": "ip-masq", "capabilities": {"portMappings": true, "io.kubernetes.cri.pod-annotations": true}}`

// lists holds a conflist of each kind, as the programs that own them write it.
var lists = map[string]string{
	"one plugin to a line": `{
  "cniVersion": "1.0.0",
  "name": "lan",
  "plugins": [
    {"type": "bridge", "ipMasq": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.1.0.0/24"}], [{"subnet": "fd01::/64"}]]}},
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`,
	"flannel, with the version last": `{
  "name":"overlay",
  "plugins":[
    {
      "type":"flannel",
      "delegate":{
        "hairpinMode":true
      }
    },
    {
      "type":"bandwidth"
    }
  ],
  "cniVersion":"0.3.1"
}`,
	"loopback first, with tabs": "\n{\n\t\"cniVersion\": \"0.4.0\",\n\t\"name\": \"jobs\",\n\t\"plugins\": [\n\t\t{\n\t\t\t\"type\": \"loopback\"\n\t\t},\n" +
		"\t\t{\n\t\t\t\"type\": \"bridge\"\n\t\t} ,\n\t\t{\n\t\t\t\"type\": \"firewall\"\n\t\t}\n\t]\n}\n\n",
	"minified":            `{"cniVersion":"1.1.0","name":"a","plugins":[{"type":"ptp"}]}`,
	"several versions":    `{"cniVersions": ["0.2.0", "1.0.0"], "name": "a", "plugins": [ {"Type": "ptp"} ]}`,
	"brackets in strings": `{"cniVersion": "1.0.0", "x": {"plugins": []}, "name": "a", "plugins": [{"type": "ptp", "note": "é\"]}, ip-masq \\"}], "y": "]"}`,
	"the key twice":       `{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "old"}], "plug\u0069ns": [{"type": "ptp"}]}`,
}

func mustParse(t *testing.T, text string) List {
	t.Helper()
	c, err := Parse("c", text)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return c
}

func mustAdd(t *testing.T, text string) List {
	t.Helper()
	c, err := mustParse(t, text).With(PlainEntry(config.DefaultDataDir))
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	return c
}

// pluginsSeenByARuntime returns each plugin's input, as libcni reads the list.
func pluginsSeenByARuntime(t *testing.T, text string) (plugins []string) {
	t.Helper()
	list, err := libcni.NetworkConfFromBytes([]byte(text))
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	for _, plugin := range list.Plugins {
		plugins = append(plugins, string(plugin.Bytes))
	}
	return plugins
}

func TestTheEntryGoesLastAndComesOutWithoutATrace(t *testing.T) {
	for kind, list := range lists {
		for _, text := range []string{list, strings.ReplaceAll(list, "\n", "\r\n")} {
			t.Run(kind, func(t *testing.T) {
				g := NewWithT(t)
				g.Expect(mustParse(t, text).Check()).To(Succeed())
				edited := mustAdd(t, text)

				before, after := pluginsSeenByARuntime(t, text), pluginsSeenByARuntime(t, edited.Text)
				g.Expect(after[:len(after)-1]).To(Equal(before))
				g.Expect(after[len(after)-1]).To(MatchJSON(shippedEntry))
				g.Expect(mustAdd(t, edited.Text).Text).To(Equal(edited.Text))

				restored, err := edited.WithoutEntry()
				g.Expect(err).NotTo(HaveOccurred())
				g.Expect(restored.Text).To(Equal(text))
			})
		}
	}
}

const multus = `{"cniVersion": "0.3.1", "name": "meta", "type": "multus", "delegates": [
  {"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "calico"}]},
  {"cniVersion": "0.3.1", "name": "side",
   "type": "ptp"}
]}
`

func TestADelegateIsEditedInItsPlace(t *testing.T) {
	otherCase := strings.NewReplacer(`"delegates"`, `"Delegates"`, `"type"`, `"TYPE"`)
	for _, text := range []string{multus, strings.ReplaceAll(multus, "\n", "\r\n"), otherCase.Replace(multus)} {
		g := NewWithT(t)
		delegates := mustParse(t, text).Delegates()
		g.Expect(delegates).To(HaveLen(2))
		for i, delegate := range delegates {
			edited, err := delegate.With(PlainEntry(config.DefaultDataDir))
			g.Expect(err).NotTo(HaveOccurred())
			var read struct{ Delegates []json.RawMessage }
			g.Expect(json.Unmarshal([]byte(edited.Text), &read)).To(Succeed())
			g.Expect(pluginsSeenByARuntime(t, string(read.Delegates[i]))).To(HaveExactElements(Not(BeEmpty()), MatchJSON(shippedEntry)))
			g.Expect(strings.Count(edited.Text, `"ip-masq"`)).To(Equal(1))
			g.Expect(edited.WithoutEntry()).To(HaveField("Text", text))
		}
	}
}

func TestTheEntryIsIndentedLikeItsNeighbour(t *testing.T) {
	edited := mustAdd(t, "{\"name\": \"a\", \"plugins\": [\r\n\t{\"type\": \"ptp\"}\r\n]}")
	NewWithT(t).Expect(edited.Text).To(Equal("{\"name\": \"a\", \"plugins\": [\r\n\t{\"type\": \"ptp\"},\r\n\t" + shippedEntry + "\r\n]}"))
}

func TestALonePluginBecomesAList(t *testing.T) {
	edited := mustAdd(t, "{\n  \"cniVersion\": \"0.4.0\", \"name\": \"solo\",\n  \"type\": \"ptp\"\n}\n")
	NewWithT(t).Expect(edited.Text).To(Equal(`{
  "cniVersion": "0.4.0",
  "name": "solo",
  "plugins": [
    {
      "cniVersion": "0.4.0", "name": "solo",
      "type": "ptp"
    },
    ` + shippedEntry + `
  ]
}
`))
}

func TestAnEntryWrittenByHandIsKeptAndRemovedWhereverItStands(t *testing.T) {
	g := NewWithT(t)
	const text = `{"name": "a", "plugins": [{"type": "ip-masq"}, {"type": "ptp"}, {"type": "ip-masq", "masquerade": false}, {"type": "portmap"}]}`
	g.Expect(mustAdd(t, text).Text).To(Equal(text))
	restored, err := mustParse(t, text).WithoutEntry()
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(restored.Text).To(Equal(`{"name": "a", "plugins": [{"type": "ptp"}, {"type": "portmap"}]}`))
}

func TestAnotherDataDirGoesIntoTheEntryAsText(t *testing.T) {
	g := NewWithT(t)
	const dir = `/srv/a "b"\c`
	edited, err := mustParse(t, lists["minified"]).With(PlainEntry(dir))
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(edited.Call(nil)).To(HaveField("DataDir", dir))
}

func TestOnlyDeclaredCapabilitiesReachTheEntry(t *testing.T) {
	g := NewWithT(t)
	args := map[string]json.RawMessage{"io.kubernetes.cri.pod-annotations": []byte(`{"ip-masq/snat-to": "192.0.2.9"}`)}
	for text, requests := range map[string]int{
		mustAdd(t, lists["minified"]).Text:                                 1,
		`{"name": "a", "plugins": [{"type": "ptp"}, {"type": "ip-masq"}]}`: 0,
	} {
		call, err := mustParse(t, text).Call(args)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(call.Container("")).To(HaveField("Request.SNATTo", HaveLen(requests)))
	}
}

func TestBadConflistsAreRefusedWithTheCause(t *testing.T) {
	for text, cause := range map[string]string{
		" \n":                        "empty",
		"\uFEFF" + lists["minified"]: "byte-order mark",
		"\xff\xfe{\x00}\x00":         "UTF-8",
		"{\n\"name\": \"a\",\n}":     "c:3: not valid JSON: invalid character '}'",
		"{\n// why\n}":               "c:2: not valid JSON: invalid character '/'",
		`{"name": "a", "plugins": [`: "c:1: not valid JSON: unexpected end",
		strings.Repeat("[", 20000):   "max depth",
		`[{"type": "ptp"}]`:          "not a CNI network configuration",
		`{"nonMasqueradeCIDRs": []}`: "not a CNI network configuration",
		`{"type": "ptp"}`:            `no "name"`,

		`{"name": "a", "plugins": [{"type": "ptp"}, null]}`:       `plugins[1] has no "type"`,
		`{"name": "a", "cniVersion": "1.0.0", "plugins": []}`:     "no plugin here gives containers an address",
		`{"name": "a", "cniVersion": "1.0.0", "type":"loopback"}`: "no plugin here gives containers an address",
		`{"name": "a", "cniVersion": "0.2.0", "type": "ptp"}`:     `cniVersion "0.2.0"`,
		`{"name": "../a", "type": "ptp"}`:                         `invalid name "../a"`,
		`{"name": "a", "type": "flannel"}`:                        `cniVersion ""`,
	} {
		c, err := Parse("c", text)
		if err == nil {
			err = c.Check()
		}
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(cause)), "%.60q", text)
	}
}

func FuzzEditing(f *testing.F) {
	for _, list := range lists {
		f.Add(list)
	}
	f.Add(`{"name": "a", "type": "ptp"}`)
	f.Add(multus)
	f.Fuzz(func(t *testing.T, text string) {
		own, err := Parse("c", text)
		if err != nil {
			return
		}
		for _, c := range append(own.Delegates(), own) {
			_ = c.Check() // it must not panic
			if !c.Main().Exists() || c.Entry().Exists() {
				continue
			}
			edited, err := c.With(PlainEntry(config.DefaultDataDir))
			if err != nil || !edited.inline[len(c.inline)].isOurs() {
				t.Fatalf("the entry is not last in %q: %v", edited.Text, err)
			}
			becameList := c.Lone && c.Delegate == 0
			if restored, err := edited.WithoutEntry(); err != nil || !becameList && restored.Text != text {
				t.Fatalf("got back %q: %v", restored.Text, err)
			}
		}
	})
}
