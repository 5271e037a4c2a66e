// Command metaplugin stands in for Multus with only a default network. Like
// Multus, it runs the first of its "delegates" through libcni under that
// conflist's own name, with a cache of its own and the runtime's container ID
// and interface. It returns the delegate's result, and keeps the delegate for DEL.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

const cacheDir = "/var/lib/cni/multus"

type netConf struct {
	CNIVersion    string            `json:"cniVersion"`
	Delegates     []json.RawMessage `json:"delegates"`
	RuntimeConfig map[string]any    `json:"runtimeConfig"`
}

func main() {
	skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: del}, version.All, "metaplugin")
}

// call is one run of the delegate.
type call struct {
	conf    netConf
	cni     *libcni.CNIConfig
	runtime *libcni.RuntimeConf
	saved   string
}

func newCall(args *skel.CmdArgs) (c call, err error) {
	if err := json.Unmarshal(args.StdinData, &c.conf); err != nil {
		return c, err
	}
	if len(c.conf.Delegates) == 0 {
		return c, errors.New(`no "delegates"`)
	}
	c.cni = libcni.NewCNIConfigWithCacheDir(filepath.SplitList(args.Path), cacheDir, nil)
	c.saved = filepath.Join(cacheDir, args.ContainerID)
	c.runtime = &libcni.RuntimeConf{
		ContainerID: args.ContainerID, NetNS: args.Netns, IfName: args.IfName, CapabilityArgs: c.conf.RuntimeConfig,
		// Multus sends these whether or not it has a pod.
		Args: [][2]string{{"IgnoreUnknown", "true"}, {"K8S_POD_NAMESPACE", ""}, {"K8S_POD_NAME", ""}},
	}
	return c, nil
}

func add(args *skel.CmdArgs) error {
	c, err := newCall(args)
	if err != nil {
		return err
	}
	delegate, err := libcni.NetworkConfFromBytes(c.conf.Delegates[0])
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(cacheDir, 0o700), os.WriteFile(c.saved, c.conf.Delegates[0], 0o600)); err != nil {
		return err
	}
	result, err := c.cni.AddNetworkList(context.Background(), delegate, c.runtime)
	if err != nil {
		return errors.Join(err, del(args))
	}
	return types.PrintResult(result, c.conf.CNIVersion)
}

func del(args *skel.CmdArgs) error {
	c, err := newCall(args)
	if err != nil {
		return err
	}
	text, err := os.ReadFile(c.saved)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	delegate, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return err
	}
	if err := c.cni.DelNetworkList(context.Background(), delegate, c.runtime); err != nil {
		return err
	}
	return os.Remove(c.saved)
}
