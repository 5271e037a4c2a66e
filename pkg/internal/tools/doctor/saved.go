package doctor

import (
	"os"
	"path/filepath"
	"strings"

	"ip-masq/pkg/internal/base/words"
)

// savedRuleFiles are where distributions keep the rules that nft loads at boot.
var savedRuleFiles = []string{
	"/etc/nftables.conf", "/etc/nftables.nft", "/etc/nftables/*", "/etc/nftables.d/*",
	"/etc/sysconfig/nftables.conf", "/var/lib/nftables/rules-save",
}

const backupSuffix = ".before-ip-masq"

// checkSavedRules is about files that were saved under a release before 0.3.0. nft
// cannot load what they hold of ours, and refuses the administrator's tables with it.
func (e *exam) checkSavedRules() {
	const check = "saved"
	for _, path := range savedRulePaths() {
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

func savedRulePaths() (all []string) {
	for _, pattern := range savedRuleFiles {
		paths, _ := filepath.Glob(pattern) // the patterns are good
		all = append(all, paths...)
	}
	return all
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
