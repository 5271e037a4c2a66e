package conflist

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/policy"
)

// Check refuses a network whose containers could not start with our entry,
// where it stands or, if there is none, where With would put it.
func (l List) Check() error {
	if err := l.checkVersion(); err != nil {
		return err
	}
	plugins := l.Plugins()
	main, ours := slices.IndexFunc(plugins, Plugin.mayGiveAddress), slices.IndexFunc(plugins, Plugin.isOurs)
	switch {
	case ours >= 0 && (main < 0 || ours < main):
		return invalid(plugins[ours].Origin(), "ip-masq is the first plugin", "put it after the one that gives the container its address, such as bridge or ptp")
	case ours >= 0 && slices.ContainsFunc(plugins[ours+1:], Plugin.isOurs):
		return invalid(plugins[ours].Origin(), "ip-masq is in the list twice (again at "+config.Place(l.Entry().Origin())+")",
			"join the two entries: the second would replace the first")
	case main < 0:
		return invalid(policy.Origin{File: l.Path}, "no plugin here gives containers an address", "name the conflist of your container network")
	case ours < 0 && main >= len(l.inline):
		return invalid(plugins[main].Origin(), "the main plugin is a drop-in, so the list's own plugins run before it",
			`write {"type": "ip-masq"} into a .conf file beside it whose name sorts later`)
	}
	return nil
}

// checkVersion goes by both kinds of runtime: older ones read only cniVersion,
// and newer ones the highest that they know of it and cniVersions.
func (l List) checkVersion() error {
	supported := config.CNIVersions()
	isSupported := func(v gjson.Result) bool { return slices.Contains(supported, v.Str) }
	version := member(l.root, "cniVersion")
	tooOld := version.Exists() && version.Str < supported[0]
	if isSupported(version) || !tooOld && slices.ContainsFunc(member(l.root, "cniVersions").Array(), isSupported) {
		return nil
	}
	return invalid(l.at(version), fmt.Sprintf("invalid cniVersion %.80q", version.String()),
		"for plugins to be chained with ip-masq, use one of "+strings.Join(supported, ", "))
}
