package wrapper

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/entry/cni"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/shim"
	"ip-masq/pkg/internal/store/records"
)

// follower is a call to portmap or firewall. Both fail without xt_comment, and
// neither brings its rules back after a firewall reload.
type follower struct {
	call     cni.Invocation
	inner    plugin
	stdin    []byte
	untagged bool
}

func wrapFollower(inner plugin, stdin []byte) error {
	var conf fields
	if json.Unmarshal(stdin, &conf) != nil {
		return inner.pass(stdin)
	}
	call, err := invocation(conf)
	if err != nil {
		return inner.pass(stdin)
	}
	f := follower{call: call, inner: inner, stdin: stdin}
	// Where we cannot tell, the plugin's own error is the better one.
	if works, err := f.call.Node.HasComments(); !works && err == nil {
		if err := f.dropComments(); err != nil {
			return fmt.Errorf("making an iptables that drops comments: %w", err)
		}
	}
	switch os.Getenv("CNI_COMMAND") {
	case "ADD":
		return f.add()
	case "DEL":
		return f.del()
	case "CHECK":
		f.repair()
	}
	return f.inner.pass(stdin)
}

func (f *follower) dropComments() error {
	self, err := os.Executable()
	if err == nil {
		f.untagged = true
		f.inner.env, err = shim.Prepare(filepath.Join(f.call.DataDir, "no-comments"), self, false)
	}
	return err
}

// makesUntaggedChain reports whether only the mapping file will say whose portmap's chain is.
func (f follower) makesUntaggedChain() bool {
	return f.untagged && f.inner.name == backend.Portmap && f.call.HasPortMappings
}

func (f follower) add() error {
	a := f.call.Attachment()
	if f.makesUntaggedChain() {
		if err := f.call.Node.NoteChain(a.PortmapChain(), a); err != nil {
			return err
		}
	}
	call, makesRules := f.describe()
	warn("cannot remove the rules that an earlier container with this ID has left", f.call.Node.PrepareCall(call))
	result, err := f.inner.run(f.stdin)
	if err != nil {
		return err
	}
	// A call with no ports is kept too: restored rules may give the container some.
	if makesRules || len(call.Addresses) > 0 && !f.call.HasPortMappings {
		warn(reloadWarning, f.call.Node.RememberCall(call))
	}
	_, err = os.Stdout.Write(result)
	return err
}

// del forgets first, so that nothing brings back what the plugin is removing.
func (f follower) del() error {
	a := f.call.Attachment()
	warn("cannot delete the copy of the container's ADD that is kept for repairs", f.call.Node.ForgetCall(a, f.inner.name))
	if err := f.inner.pass(f.stdin); err != nil {
		return err
	}
	// Without its port mappings, portmap's DEL leaves the chain for the sweep.
	if f.makesUntaggedChain() {
		warn("cannot update the mapping file", f.call.Node.NoteChain(a.PortmapChain(), names.Attachment{}))
	}
	return nil
}

// repair comes before the plugin's own CHECK, whose failure would cost the
// allocation. A CHECK has the ADD's input, so it serves older containers too.
func (f follower) repair() {
	if a := f.call.Attachment(); f.call.Node.Knows(a) {
		if call, makesRules := f.describe(); makesRules {
			warn(reloadWarning, f.call.Node.RememberCall(call))
		}
		warn("cannot put the container's rules back", f.call.Node.Repair(a))
	}
}

const reloadWarning = "this plugin's rules for the container cannot be put back after a firewall reload"

// describe returns the call as it would be made again.
func (f follower) describe() (call records.Call, makesRules bool) {
	call = records.Call{Attachment: f.call.Attachment(), Plugin: f.inner.name, Input: f.stdin, Ports: f.call.Ports}
	link, err := f.call.Interface(f.call.PrevResult)
	if err != nil {
		return call, false
	}
	call.Addresses, call.HostLink = records.Of(call.Attachment, link).Addrs(), link.HostLink
	call.Path, _ = filepath.Abs(f.inner.path)
	call.Env = append(slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return !slices.ContainsFunc([]string{"CNI_", "PATH=", "XTABLES_"}, func(start string) bool { return strings.HasPrefix(pair, start) })
	}), f.inner.env...)
	var settings struct{ Backend string }
	_ = json.Unmarshal(f.stdin, &settings) // the plugin judges it
	call.Unseen = call.Plugin == backend.Firewall && settings.Backend != "iptables"
	return call, call.Plugin == backend.Firewall || len(call.Ports) > 0
}
