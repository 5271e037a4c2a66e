package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/policy"
)

// checkRefusal fails unless err is fit to show: a refusal with a remedy, on
// one line, with nothing that a terminal would act on.
func checkRefusal(t *testing.T, err error) {
	t.Helper()
	var refused *refusal.Error
	if !errors.As(err, &refused) || refused.Remedy == "" {
		t.Fatalf("not a refusal with a remedy: %v", err)
	}
	checkInert(t, err.Error())
}

func checkInert(t *testing.T, text string) {
	t.Helper()
	if len(text) > 2000 || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		t.Fatalf("too long, or holds control characters: %q", text)
	}
}

func checkPrefix(t *testing.T, p netip.Prefix) {
	t.Helper()
	if !p.IsValid() || p != p.Masked() || p.Addr().Is4In6() {
		t.Fatalf("bad range %v", p)
	}
}

func FuzzPolicy(f *testing.F) {
	for _, text := range []string{everyKey, selecting, namingCluster} {
		f.Add([]byte(text))
	}
	for text := range badSelectors() {
		f.Add([]byte("workloads:\n- " + text))
	}
	for _, form := range formsOfOnePolicy() {
		f.Add([]byte(form))
	}
	for _, bad := range badPolicies() {
		f.Add([]byte(bad.text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		source, err := ParseFiles([]File{{Name: "p", Data: data}})
		if err != nil {
			checkRefusal(t, err)
			return
		}
		settings, warnings := Merge(&Source{}, source, false)
		for _, w := range warnings {
			checkInert(t, w.String())
		}
		p, err := settings.Policy(Container{Args: set{argPodNamespace: "billing", argPodUID: "uid"}, Labels: Labels{Pod: {}}, Ranges: twoNodes()})
		if err != nil {
			t.Fatal(err)
		}
		for _, r := range slices.Concat(p.Network.Keep, p.Network.Masquerade, p.Workload.Keep, p.Workload.Masquerade) {
			checkPrefix(t, r.Prefix)
		}
		for _, name := range p.Interfaces {
			if len(name) > 15 || name[0] == '-' || strings.ContainsAny(name, " \t\r\n\"'\\/!#") {
				t.Fatalf("interface %q", name)
			}
		}
		for _, s := range p.SNAT {
			if !s.To.IsValid() || s.To.Zone() != "" || len(s.Ports) > 0 && s.Protocol == 0 {
				t.Fatalf("snat entry %+v", s)
			}
		}
	})
}

func FuzzPortRanges(f *testing.F) {
	for _, seed := range []string{"22", "1024-29999,32768-65535", " 1 - 2 , 3", "5-9,1-6,65535", "0", "9-1", "65536", "-", "1-2-3", "1.0-2.0", ",,"} {
		f.Add(seed)
	}
	read := func(text string) ([]policy.PortRange, error) {
		quoted, _ := json.Marshal(text)
		source, err := ParseEntry([]byte(`{"toPorts":` + string(quoted) + `}`))
		if err != nil {
			return nil, err
		}
		return source.ToPorts.Value, nil
	}
	f.Fuzz(func(t *testing.T, text string) {
		ranges, err := read(text)
		if err != nil {
			checkRefusal(t, err)
			return
		}
		var written, kept [1 << 16]bool
		for item := range strings.SplitSeq(strings.ReplaceAll(strings.Join(strings.Fields(text), ""), ".0", ""), ",") {
			var first, last int
			switch n, _ := fmt.Sscanf(item, "%d-%d", &first, &last); n {
			case 0:
				continue
			case 1:
				last = first
			}
			for port := first; port <= last; port++ {
				written[port] = true
			}
		}
		for i, r := range ranges {
			if r.First == 0 || i > 0 && int(r.First) <= int(ranges[i-1].Last)+1 {
				t.Fatalf("not sorted and apart: %v", ranges)
			}
			for port := int(r.First); port <= int(r.Last); port++ {
				kept[port] = true
			}
		}
		if written != kept {
			t.Fatalf("%q was read as %v", text, ranges)
		}
	})
}

func FuzzRequest(f *testing.F) {
	f.Add("IgnoreUnknown=1;IP_MASQ_NON_MASQUERADE_CIDRS=10.1.0.0/16, 10.2.0.9", `{"ip-masq/snat-to":"192.0.2.9"}`, `{"masqueradeCIDRs":["10.3.0.0/16"]}`)
	f.Add("IP_MASQ_SNAT_TO=192.0.2.9\n-F;a=\xff", `{"ip-masq/masquerade-cidrs":"rfc1918"}`, `{"snatTo":{"a":1}}`)
	f.Add("", `{"ip-masq/non-masquerade-cidrs":"10.0.0.0/7"}`, `null`)
	allowed, floating := netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("192.0.2.8/30")
	settings := Settings{AllowRequests: Allowance{Keep: []netip.Prefix{allowed}, Masquerade: []netip.Prefix{allowed}, SNATTo: []netip.Prefix{floating}}}

	f.Fuzz(func(t *testing.T, cniArgs, annotations, args string) {
		call, err := ParseCall([]byte(`{"runtimeConfig":{"` + annotationsCapability + `":` + annotations + `},"args":{"cni":` + args + `}}`))
		var c Container
		var p policy.Policy
		if err == nil {
			if !json.Valid(call.Entry) {
				t.Fatalf("entry %q", call.Entry)
			}
			c, err = call.Container(cniArgs)
		}
		if err == nil {
			p, err = settings.Policy(c)
		}
		if err != nil {
			checkRefusal(t, err)
			return
		}
		for _, r := range slices.Concat(p.Request.Keep, p.Request.Masquerade) {
			checkPrefix(t, r.Prefix)
			if r.Prefix.Bits() < allowed.Bits() || !allowed.Contains(r.Prefix.Addr()) {
				t.Fatalf("%v got past allowRequests", r.Prefix)
			}
		}
		for _, s := range p.SNAT {
			if !floating.Contains(s.To) {
				t.Fatalf("%v got past allowRequests", s.To)
			}
		}
		var stored Container
		if data, err := json.Marshal(c); err != nil || json.Unmarshal(data, &stored) != nil || !reflect.DeepEqual(c, stored) {
			t.Fatalf("%+v comes back from a record as %+v", c, stored)
		}
	})
}
