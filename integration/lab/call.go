package lab

import (
	"encoding/json"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// Call is one run of ip-masq as a plugin, with nothing checked or added on the
// way. For another plugin, change Args[0] of its Command.
type Call struct {
	Verb                       string
	ContainerID, IfName, NetNS string
	// Args is CNI_ARGS.
	Args  string
	Input Config
	// Env overrules the other variables, PATH included.
	Env []string
}

// Call returns the call that a runtime would make to the network's ip-masq
// entry, with the last Add's result as prevResult.
func (c *Container) Call(verb string, network Network) Call {
	call := Call{Verb: verb, ContainerID: c.ID, IfName: c.IfName, NetNS: c.NetNS, Input: network.Input("ip-masq")}
	pairs := make([]string, len(c.Args))
	for i, pair := range c.Args {
		pairs[i] = pair[0] + "=" + pair[1]
	}
	call.Args = strings.Join(pairs, ";")
	if c.Result != nil {
		result := *c.Result // GetAsVersion may write to its receiver
		if converted, err := result.GetAsVersion(network.Version); err == nil {
			call.Input["prevResult"] = converted
		}
	}
	return call
}

// GC returns a GC call for ip-masq alone. libcni's own GC would first send a
// DEL for each attachment in its cache, and leave the plugin nothing to find.
func GC(network Network, valid ...*Container) Call {
	attachments := []types.GCAttachment{}
	for _, c := range valid {
		attachments = append(attachments, types.GCAttachment{ContainerID: c.ID, IfName: c.IfName})
	}
	call := Call{Verb: "GC", Input: network.Input("ip-masq")}
	call.Input["cni.dev/valid-attachments"] = attachments
	return call
}

// Command returns the call as a command, to be changed or started.
func (n *Node) Command(c Call) Command {
	return Command{Args: []string{n.Binary}, Stdin: c.Input.JSON(), Env: append([]string{
		"CNI_COMMAND=" + c.Verb, "CNI_CONTAINERID=" + c.ContainerID, "CNI_IFNAME=" + c.IfName,
		"CNI_NETNS=" + c.NetNS, "CNI_ARGS=" + c.Args, "CNI_PATH=" + strings.Join(n.CNIPath, ":"),
	}, c.Env...)}
}

// Plugin makes the call.
func (n *Node) Plugin(c Call) Result { return n.Exec(n.Command(c)) }

// CNIError returns the error that a failed plugin printed, or nil.
func (r Result) CNIError() *types.Error {
	var failure types.Error
	if r.Code == 0 || json.Unmarshal([]byte(r.Stdout), &failure) != nil {
		return nil
	}
	return &failure
}
