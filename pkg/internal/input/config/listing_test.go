package config

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

func listed(g Gomega, entry string, texts ...string) (lines []string) {
	fromEntry, err := ParseEntry([]byte(entry))
	g.Expect(err).NotTo(HaveOccurred())
	var files []File
	for i, text := range texts {
		files = append(files, File{Name: string(rune('a' + i)), Data: []byte(text)})
	}
	fromFiles, err := ParseFiles(files)
	g.Expect(err).NotTo(HaveOccurred())
	for _, v := range Values(fromEntry, fromFiles, false) {
		lines = append(lines, fmt.Sprintf("%s %s (%s)", v.Key, v.Text, cmp.Or(Place(v.Origin), string(v.From))))
	}
	return lines
}

func TestEveryKeyIsListedWithItsLine(t *testing.T) {
	g := NewWithT(t)
	settings := []string{
		"nonMasqueradeCIDRs: 10.0.0.0/8", "masqueradeCIDRs: fd00::/8", "masquerade: false", "masqLinkLocal: true", "masqLinkLocalIPv6: false",
		"enableIPv6: false", "randomFully: false", "toPorts: [9, 20-30]", "snat: {to: 192.0.2.9, destinations: [10.1.0.0/16], protocol: udp, ports: [53]}",
		"masqueradeInterfaces: eth*", "dropInvalid: true", "guardAddresses: true", "backend: nftables", "comments: off", "yieldMark: 0x10", "sweep: false",
		"resyncInterval: 5s", "logFile: /l", "logLevel: warn", "flowLog: /f", "flowLogMiB: 3", "gatewayPort: 9", "gatewayMark: 0xf00",
		"resolvers: 10.50.0.53",
		"gateways: {name: g, from: [10.1.0.0/16], nodes: [{address: 10.2.1.2, to: [192.0.2.1, fd00::1]}], check: 192.0.2.7:443}",
	}
	want := []string{"configPaths [/p] (conflist)", "dataDir /d (conflist)"}
	for i, setting := range settings {
		want = append(want, fmt.Sprintf("%s (a:%d)", strings.Replace(setting, ":", "", 1), i+1))
	}
	g.Expect(listed(g, `{"configPaths": "/p", "dataDir": "/d"}`, strings.Join(settings, "\n"))).To(ConsistOf(want))
	g.Expect(want).To(HaveLen(len(topKeys)-len([]string{"workloads", "allowRequests", "cidrLimit"})), "a new key must be listed")
}

func TestAValueIsPlacedWhereItWasDecided(t *testing.T) {
	g := NewWithT(t)
	g.Expect(listed(g,
		`{"sweep": false, "backend": "nftables", "masqLinkLocalIPv6": true, "masqueradeInterfaces": "a", "workloads": {"match": {}, "randomFully": true}}`,
		"sweep: true\nmasqLinkLocal: true\ndropInvalid: true\nlogFile: /l\nmasqueradeInterfaces:\n- b\n- c\nallowRequests: {snatTo: 192.0.2.9}",
		"masqLinkLocal: false\nmasqLinkLocalIPv6: false\nsweep: false\ndropInvalid:\nlogFile: ''\n"+
			"workloads:\n- match: {K: v*}\n  snat: {to: 192.0.2.8}\n  randomFully: false\nallowRequests:\n  snatTo: 192.0.2.8",
	)).To(ContainElements(
		"sweep false (b:3)", "backend nftables (conflist)", "enableIPv6 true (default)", "randomFully on where supported (default)",
		"masqLinkLocal true (a:2)", "masqLinkLocalIPv6 true (conflist)", "dropInvalid true (a:3)", "logFile /l (a:4)",
		"masqueradeInterfaces a (conflist)", "masqueradeInterfaces b (a:6)", "masqueradeInterfaces c (a:7)",
		"allowRequests.snatTo 192.0.2.9/32 (a:8)", "allowRequests.snatTo 192.0.2.8/32 (b:11)",
		"workloads[0].randomFully true (conflist)", `workloads[1].match {K: "v*"} (b:7)`,
		"workloads[1].snat {to: 192.0.2.8} (b:8)", "workloads[1].randomFully false (b:9)"))
}
