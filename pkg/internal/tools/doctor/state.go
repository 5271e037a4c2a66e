package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// writePolicy returns the commands that add a policy file to a network.
func (e *exam) writePolicy(network, name, content string) string {
	var paths []string
	if i := slices.IndexFunc(e.Networks, func(n NetworkSurvey) bool { return n.Name == network && n.Current != nil }); i >= 0 {
		paths = e.Networks[i].Current.Settings.ConfigPaths
	}
	var lastFile policy.Origin
	for _, path := range paths {
		if isFolder(path) {
			return fmt.Sprintf("mkdir -p %s && echo %s > %s && %s", words.Quote(path), words.Quote(content), words.Quote(filepath.Join(path, name)), e.command("sync"))
		}
		lastFile.File = path
	}
	// The network reads no folder, so a new file would go unseen.
	return e.edit(lastFile) + " # add " + content
}

// isFolder goes by the name if nothing is there yet.
func isFolder(path string) bool {
	if info, err := os.Stat(path); err == nil {
		return info.IsDir()
	}
	return filepath.Ext(path) == "" || filepath.Ext(path) == ".d"
}

// edit returns the commands that open a policy file at a line, and apply it.
// A runtime does not say which conflist it read, and only it can apply one.
func (e *exam) edit(at policy.Origin) string {
	if at.File == "" || at.File == config.ConflistOrigin {
		return `find /etc/cni/net.d -type f -exec grep -q '"ip-masq"' {} ';' -exec ${EDITOR:-vi} {} ';'`
	}
	if _, err := os.Lstat(at.File); err != nil && isFolder(at.File) {
		return "mkdir -p " + words.Quote(at.File) + " && " + e.command("sync")
	}
	return fmt.Sprintf("${EDITOR:-vi} +%d %s && %s", max(at.Line, 1), words.Quote(at.File), e.command("sync"))
}

func (e *exam) checkPolicies() {
	const check = "policy"
	for _, n := range e.Networks {
		if n.Fault != nil {
			var at policy.Origin
			if bad, ok := errors.AsType[*config.Error](n.Fault); ok {
				at = bad.Origin
			}
			e.add(Fault, check, fmt.Sprintf("network %s stays on its last good policy: %v", n.Name, n.Fault), e.edit(at))
		} else {
			for _, warning := range n.Current.Warnings {
				e.add(Warning, check, fmt.Sprintf("network %s: %s", n.Name, warning), e.edit(warning.Origin))
			}
		}
		if n.Outdated > 0 {
			e.add(Warning, check, fmt.Sprintf("network %s has %s on an older policy than its files give", n.Name, count(n.Outdated, "container")), e.command("sync"))
		}
	}
	e.otherwise(check, "the files of "+count(len(e.Networks), "network")+" are good and in force")
}

func (e *exam) checkDrift() {
	const check = "drift"
	for _, place := range backend.RuleSets() {
		if drift := e.Drifts[place]; len(drift) > 0 {
			e.add(Fault, check, fmt.Sprintf("%s differs from the records: %s", place, words.Summary(drift)), e.command("sync"))
		}
	}
	for _, u := range e.Unreadable {
		if errors.Is(u.Err, records.ErrCorrupt) {
			e.add(Warning, check, fmt.Sprintf("%v; the container keeps its rules, but sync cannot reach it until it restarts", u.Err),
				"rm "+words.Quote(e.Store().Path(u.Key)))
		} else {
			e.add(OK, check, "not checked: "+u.Err.Error(), "")
		}
	}
	e.otherwise(check, "the kernel agrees with the records of "+count(len(e.Live), "attachment"))
}
