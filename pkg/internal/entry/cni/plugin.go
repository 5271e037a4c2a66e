// Package cni is the chained plugin: it speaks the CNI protocol for the node package.
package cni

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/tools/install"
)

// Main answers the runtime's call and returns the exit status.
func Main() int {
	// skel looks at the netns only after an ADD has been made, and would fail a DEL for it.
	override := strings.ToUpper(os.Getenv("CNI_NETNS_OVERRIDE"))
	_ = os.Setenv("CNI_NETNS_OVERRIDE", "1")
	add := add
	if override != "1" && override != "TRUE" {
		add = addToContainer
	}
	verbs := skel.CNIFuncs{Add: verb(following(add)), Del: verb(following(del)), Check: verb(check), GC: verb(gc), Status: verb(status)}
	failure := skel.PluginMainFuncsWithError(verbs, version.PluginSupports(config.CNIVersions()...), "")
	if failure == nil {
		return 0
	}
	_ = withRemedy(failure).Print()
	return 1
}

// Invocation is one call by the runtime.
type Invocation struct {
	*skel.CmdArgs
	config.Call
	Node *node.Node
	Host inventory.Host
	// Ports holds the port mappings, where the runtime passes them.
	Ports []backend.HostPort
}

// NewInvocation reads a call. It does not judge the settings.
func NewInvocation(args *skel.CmdArgs, stdin []byte) (Invocation, error) {
	call, err := config.ParseCall(stdin)
	if err != nil {
		return Invocation{}, err
	}
	logs := logging.ForPlugin(logging.Destination{File: call.LogFile, Level: call.LogLevel})
	host := inventory.NewHost(call.DataDir, logs)
	i := Invocation{CmdArgs: args, Call: call, Node: node.On(host), Host: host}
	if call.HasPortMappings {
		i.Ports = hostPorts(stdin)
	}
	return i, nil
}

// Attachment returns the three names.
func (i Invocation) Attachment() names.Attachment {
	return names.Attachment{Network: i.Name, ContainerID: i.ContainerID, IfName: i.IfName}
}

// Request returns the ADD for a main plugin's result.
func (i Invocation) Request(result []byte) (node.Request, error) {
	req := node.Request{Attachment: i.Attachment(), Entry: i.Entry, Ports: i.Ports}
	req.KnowsPorts = gjson.GetBytes(i.StdinData, "capabilities.portMappings").Bool()
	var err error
	if req.Interface, err = i.Interface(result); err == nil {
		req.Container, err = i.Container(i.Args)
	}
	return req, err
}

// GCRequest returns what a GC call says about the network's containers.
func (i Invocation) GCRequest() sweep.Request {
	request := sweep.Request{Network: i.Name, HasValid: i.HasValidAttachments}
	for _, valid := range i.ValidAttachments {
		request.Valid = append(request.Valid, names.Attachment{Network: i.Name, ContainerID: valid.ContainerID, IfName: valid.IfName})
	}
	return request
}

func verb(run func(Invocation) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		i, err := NewInvocation(args, args.StdinData)
		if err == nil {
			err = run(i)
		}
		return Coded(err)
	}
}

// following first brings the conflist's copy up to date, for the runtime's next call.
func following(run func(Invocation) error) func(Invocation) error {
	return func(i Invocation) error {
		install.FollowOriginals(i.DataDir, i.Host.Logs.Own)
		return run(i)
	}
}

// Interface reads, of a result, the fields that every version from 0.3.0 on has in common.
func (i Invocation) Interface(data []byte) (cniresult.Interface, error) {
	var result types100.Result
	if err := json.Unmarshal(data, &result); err != nil {
		return cniresult.Interface{}, types.NewError(types.ErrDecodingFailure, fmt.Sprintf("prevResult cannot be read: %v", err), "fix the plugin that runs before ip-masq")
	}
	return cniresult.Read(&result, i.IfName)
}

func addToContainer(i Invocation) error {
	given, _ := os.Stat(i.Netns)
	own, _ := os.Stat("/proc/self/ns/net")
	if os.SameFile(given, own) {
		return types.NewError(types.ErrInvalidNetNS, fmt.Sprintf("CNI_NETNS %q is the node's own namespace", i.Netns), "pass the container's")
	}
	return add(i)
}

func add(i Invocation) error {
	if i.PrevResult == nil {
		return types.NewError(types.ErrInvalidNetworkConfig, "prevResult is missing",
			`ip-masq is a chained plugin: list it in "plugins" after bridge, ptp or flannel`)
	}
	req, err := i.Request(i.PrevResult)
	if err != nil {
		return err
	}
	reply, err := inVersion(i.CNIVersion, i.PrevResult, gjson.GetBytes(i.PrevResult, "cniVersion").Str)
	if err != nil {
		return types.NewError(types.ErrIncompatibleCNIVersion, fmt.Sprintf("prevResult cannot be passed on as version %s: %v", i.CNIVersion, err),
			"fix the plugin that runs before ip-masq")
	}
	if err := i.Node.Add(req); err != nil {
		return err
	}
	_, err = os.Stdout.Write(reply)
	return err
}

// inVersion returns the result's own bytes where it can, so that fields that
// we do not know pass through too.
func inVersion(want string, result []byte, have string) ([]byte, error) {
	if have == want {
		return result, nil
	}
	if have == "" {
		var fields map[string]json.RawMessage
		if err := json.Unmarshal(result, &fields); err != nil {
			return nil, err
		}
		fields["cniVersion"] = json.RawMessage(`"` + want + `"`)
		return json.Marshal(fields)
	}
	parsed, err := create.Create(have, result)
	if err == nil {
		parsed, err = parsed.GetAsVersion(want)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(parsed)
}

func del(i Invocation) error {
	i.Node.Del(i.Attachment(), i.Netns)
	return nil
}

func check(i Invocation) error {
	if i.PrevResult == nil {
		return i.Node.Check(i.Attachment(), nil)
	}
	result, err := i.Interface(i.PrevResult)
	if err != nil {
		return err
	}
	return i.Node.Check(i.Attachment(), &result)
}

func gc(i Invocation) error { return i.Node.GC(i.GCRequest(), i.Entry, false) }

func status(i Invocation) error { return NotAvailable(i.Node.Status(i.Name, i.Entry, false)) }
