package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// savedRuleFiles are where distributions keep the rules that nft loads at boot.
var savedRuleFiles = []string{
	"/etc/nftables.conf", "/etc/nftables.nft", "/etc/nftables/*", "/etc/nftables.d/*",
	"/etc/sysconfig/nftables.conf", "/var/lib/nftables/rules-save",
}

const backupSuffix = ".before-ip-masq"

// checkSavedRules is about iptables-nft's NETMAP, which nft can list but cannot
// load. nft then refuses the whole file, the administrator's tables included.
func (e *exam) checkSavedRules() {
	const check = "saved"
	for _, pattern := range savedRuleFiles {
		paths, _ := filepath.Glob(pattern) // the patterns are good
		for _, path := range paths {
			text := readSaved(path)
			if table := "table netdev cni_ip_masq_egress"; strings.Contains(text, table) {
				e.add(Warning, check, path+" holds our "+table+", whose devices are not there at boot, so on most kernels nft will load none of that file; take it out",
					"sed -i"+backupSuffix+` '/^`+table+` /,/^}/d' `+words.Quote(path))
			}
			if holdsOurNETMAP(text) {
				e.add(Warning, check, path+" holds our iptables-nft rules, so nft will load none of that file; take them out, and save only your own tables",
					"sed -i"+backupSuffix+` -E '/^\s*chain CNI-IPM/,/^\s*\}/d; /(jump|goto) CNI-IPM/d' `+words.Quote(path))
			}
		}
	}
	if slices.ContainsFunc(e.Live, func(r *records.Record) bool { return r.Backend == backend.IPTablesNFT }) {
		e.otherwise(check, "never save this node's rules with nft list ruleset: nft cannot load iptables-nft's NETMAP, and would refuse the whole file; use iptables-save")
	}
}

func readSaved(path string) string {
	// Reading a pipe or a device might never end.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || strings.HasSuffix(path, backupSuffix) {
		return ""
	}
	text, _ := os.ReadFile(path) // one that we cannot read tells nothing
	return string(text)
}

func holdsOurNETMAP(text string) bool {
	inOurChain := false
	for line := range strings.Lines(text) {
		if name, starts := strings.CutPrefix(strings.TrimSpace(line), "chain "); starts {
			inOurChain = strings.HasPrefix(name, "CNI-IPM")
		}
		if inOurChain && strings.Contains(line, "xt target") && strings.Contains(line, "NETMAP") {
			return true
		}
	}
	return false
}
