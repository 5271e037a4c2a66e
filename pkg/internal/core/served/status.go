// Package served finds out whether another program masquerades a network's
// containers, which decides what masquerade: auto does.
package served

import (
	"slices"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
)

// Status says which case of masquerade: auto holds, and why.
type Status struct {
	Served bool   `json:"served"`
	Reason string `json:"reason"`
}

// Judge returns the status of a network. Unless masquerade is auto, that is the zero value.
func Judge(known facts.Network, settings *config.Settings) Status {
	switch {
	case settings.AlwaysServed:
		return Status{true, "podman or Docker decides whether to masquerade it"}
	case !settings.Auto():
		return Status{}
	case known.Answer == facts.Masqueraded:
		return Status{true, "another program masqueraded a test packet"}
	case !slices.Contains([]string{"", "bridge", "ptp", "flannel"}, known.Main) && !settings.NamesExemptions:
		return Status{true, "its main plugin, " + known.Main + ", may be meant to keep the containers' addresses, and the policy has no nonMasqueradeCIDRs"}
	case known.Answer == facts.Untouched:
		return Status{false, "no other program masqueraded a test packet"}
	case known.Trouble != "":
		return Status{false, "the test for another masquerader gave no result: " + known.Trouble}
	}
	return Status{false, "there has been no container to send a test packet from"}
}

// Describe tells of the status in a sentence with no full stop, or is "" for the zero value.
func (s Status) Describe(network string) string {
	switch {
	case s == Status{}:
		return ""
	case s.Served:
		return "network " + network + " is served (" + s.Reason + "), so ip-masq changes only what its lists and snat entries name"
	}
	return "network " + network + " is not served (" + s.Reason + "), so ip-masq masquerades it"
}
