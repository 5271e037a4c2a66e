package wrapper

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"

	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/entry/cni"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/store/logging"
)

// invocation is our own side of a wrapped call. The plugin's keys are not our
// settings, so it has the defaults and the policy files. Refusing names and
// variables that are not valid is left to the real plugin.
func invocation(conf fields) (cni.Invocation, error) {
	args := &skel.CmdArgs{ContainerID: os.Getenv("CNI_CONTAINERID"), IfName: os.Getenv("CNI_IFNAME"), Args: os.Getenv("CNI_ARGS")}
	return cni.NewInvocation(args, conf.only("cniVersion", "name", "prevResult", "args", "runtimeConfig", "cni.dev/valid-attachments"))
}

func warn(what string, err error) {
	if err != nil {
		logging.ForPlugin(logging.Destination{}).Own.Warn(what, "containerID", os.Getenv("CNI_CONTAINERID"), "error", err)
	}
}

// bridge is a call to a bridge whose ipMasq we take over.
type bridge struct {
	cni.Invocation
	inner plugin
	// stdin is the configuration without ipMasq.
	stdin []byte
	ipam  hostlocal.IPAM
}

func wrapBridge(inner plugin, stdin []byte) error {
	var conf fields
	var own struct {
		IPMasq bool           `json:"ipMasq"`
		IPAM   hostlocal.IPAM `json:"ipam"`
	}
	// A part of ipam in a form that we do not know is no reason to step aside.
	_ = json.Unmarshal(stdin, &own)
	if json.Unmarshal(stdin, &conf) != nil {
		return inner.pass(stdin)
	}
	i, err := invocation(conf)
	if !own.IPMasq {
		// The chained plugin's own CHECK, further down the list, would only report.
		if err == nil && os.Getenv("CNI_COMMAND") == "CHECK" && i.Node.Knows(i.Attachment()) {
			warn("cannot repair the container's rules", i.Node.Repair(i.Attachment()))
		}
		return inner.pass(stdin)
	}
	if err == nil && !slices.Contains(config.CNIVersions(), i.CNIVersion) {
		err = fmt.Errorf("cniVersion is %q; set it to one of %s", i.CNIVersion, strings.Join(config.CNIVersions(), ", "))
	}
	if err != nil {
		// bridge then masquerades as it always has.
		passErr := inner.pass(stdin)
		if passErr == nil && os.Getenv("CNI_COMMAND") == "ADD" {
			warn("the container has no policy, and is left to bridge's ipMasq", err)
		}
		return passErr
	}
	// bridge, like us, reads keys in any letter case.
	maps.DeleteFunc(conf, func(key string, _ json.RawMessage) bool { return strings.EqualFold(key, "ipMasq") })
	b := bridge{Invocation: i, inner: inner, stdin: conf.encode(), ipam: own.IPAM}

	command := os.Getenv("CNI_COMMAND")
	switch command {
	case "ADD":
		return b.add()
	case "DEL":
		return b.del()
	}
	if err := inner.pass(b.stdin); err != nil {
		return err
	}
	switch command {
	case "CHECK":
		// Nomad destroys an allocation whose CHECK fails.
		warn("cannot adopt or repair the container's rules", b.adoptOrRepair())
	case "GC":
		return b.Node.GC(b.GCRequest(), b.Entry, true)
	case "STATUS":
		return cni.NotAvailable(b.Node.Status(b.Name, b.Entry, true))
	}
	return nil
}

func (b bridge) request(result []byte) (node.Request, error) {
	req, err := b.Request(result)
	req.Wrapped, req.Leases = true, b.ipam.Store(b.Name)
	return req, err
}

func (b bridge) add() error {
	result, err := b.inner.run(b.stdin)
	if err != nil {
		return err
	}
	req, err := b.request(result)
	if err == nil {
		err = b.Node.Add(req)
	}
	if err != nil {
		// Nomad tries again with no DEL between, which bridge would refuse.
		b.inner.env = []string{"CNI_COMMAND=DEL"}
		_, undoErr := b.inner.runQuietly(b.stdin)
		warn("cannot undo bridge's ADD", undoErr)
		return err
	}
	_, err = os.Stdout.Write(result)
	return err
}

// del takes our rules away first, while the address is still the container's.
func (b bridge) del() error {
	a := b.Attachment()
	if r := b.Node.Del(a, os.Getenv("CNI_NETNS")); r == nil || r.Adopted {
		warn("cannot remove the rules of bridge's ipMasq; a later call or ip-masq gc will", b.Node.DelBridgeRules(a))
	}
	return b.inner.pass(b.stdin)
}

func (b bridge) adoptOrRepair() error {
	req, err := b.request(b.PrevResult)
	if err == nil {
		req.Adopt = true
		err = b.Node.Add(req)
	}
	return errors.Join(err, b.Node.Repair(b.Attachment()))
}
