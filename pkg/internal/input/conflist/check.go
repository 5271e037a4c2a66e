package conflist

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/policy"
)

// Check refuses a network whose containers could not start with our entry.
func (l List) Check() error {
	if !l.Main().Exists() {
		return invalid(policy.Origin{File: l.Path}, "no plugin here gives containers an address", "name the conflist of your container network")
	}
	return l.checkVersion()
}

func (l List) checkVersion() error {
	supported := []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
	// Older runtimes read only cniVersion, and newer ones the highest of cniVersions that they know.
	version := member(l.root, "cniVersion")
	versions := []gjson.Result{version}
	if !version.Exists() {
		versions = member(l.root, "cniVersions").Array()
	}
	if slices.ContainsFunc(versions, func(v gjson.Result) bool { return slices.Contains(supported, v.Str) }) {
		return nil
	}
	return invalid(l.at(version), fmt.Sprintf("invalid cniVersion %.80q", version.String()),
		"plugins can be chained with ip-masq at "+strings.Join(supported, ", "))
}
