// Package install puts the plugin into a node's network, and takes it out, in
// an order that at no point keeps a container from starting or stopping.
package install

import (
	"cmp"
	"fmt"
	"log/slog"
	"path/filepath"

	"ip-masq/pkg/internal/core/flows"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/revisions"
)

const pluginType = conflist.EntryType

// NetavarkDir holds the copy that podman 5 runs. It is never in CopiesFile, where
// the upgrade of a release that cannot stand in for netavark would find it.
const NetavarkDir = "/usr/local/libexec/ip-masq"

// Installer holds what the operator chose. Paths that are empty are looked for.
type Installer struct {
	Conflists []string
	// All stands for every network in the usual folders.
	All             bool
	BinDir, DataDir string
	DryRun, Force   bool
	// Watched says that sync --watch follows, and looks after the rules of recorded containers.
	Watched bool
	// PlainEntry writes a new entry with no settings, as 0.2.0 did.
	PlainEntry bool
	// KeepCopy keeps a copy with our entry ahead of a conflist that its owner may write again.
	KeepCopy bool

	Binary *Binary
	Layout conflist.Layout
	// Engines are those to name when there is no conflist.
	Engines []Engine
	// WrapperDir is where Nomad's wrapper goes by default, and NetavarkDir where podman's does.
	WrapperDir, NetavarkDir string
	// CopiesFile lists the folders outside Layout that hold the plugin.
	CopiesFile string
	Report     Reporter
	Log        *slog.Logger
}

// ForThisNode returns an Installer that knows the usual places.
func ForThisNode(log *slog.Logger) Installer {
	return Installer{
		Layout: conflist.UsualLayout(), WrapperDir: "/opt/cni/ip-masq", NetavarkDir: NetavarkDir,
		CopiesFile: "/var/lib/cni/ip-masq.copies", Log: log,
	}
}

// Reporter is told what happens, in whole sentences.
type Reporter interface {
	// Change comes before the change is made, and in a dry run instead of it.
	// diff is empty unless a conflist is edited.
	Change(text, diff string)
	Note(text string)
	Warn(text string)
	// Affected comes before running containers get the policy, and in a dry run instead.
	Affected(groups []flows.Group)
}

func (in Installer) change(text, diff string, apply func() error) error {
	in.Report.Change(text, diff)
	if in.DryRun {
		return nil
	}
	return apply()
}

// dataDirOf returns the folder of the network's records. An entry that exists
// knows better than the flag, which must not contradict it.
func (in Installer) dataDirOf(file conflist.List) (string, error) {
	if !file.Entry().Exists() {
		return cmp.Or(in.DataDir, config.DefaultDataDir), nil
	}
	call, err := file.Call(nil)
	if err != nil {
		return "", err
	}
	if in.DataDir != "" && filepath.Clean(in.DataDir) != filepath.Clean(call.DataDir) {
		return "", fmt.Errorf("%s keeps its records in %s, not in %s; leave out --data-dir", file.Path, call.DataDir, in.DataDir)
	}
	return call.DataDir, nil
}

// network is a conflist and the node that keeps its records.
type network struct {
	list     conflist.List
	node     *node.Node
	dataDir  string
	policies *revisions.Store
}

func (in Installer) openNetwork(dataDir string, c conflist.List) network {
	return network{c, node.Open(dataDir, in.Log), dataDir, revisions.Open(dataDir)}
}

// resolve returns the policy that a new container would get.
func (n network) resolve() (*revisions.Revision, error) {
	call, err := n.list.Call(nil)
	if err != nil {
		return nil, err
	}
	return n.policies.Current(n.list.Name(), call.Entry, false)
}

// namedDirs returns the folders of the conflists that the operator named.
func (in Installer) namedDirs() (dirs []string) {
	for _, path := range in.Conflists {
		dirs = append(dirs, filepath.Dir(path))
	}
	return dirs
}

func (in Installer) removePending(paths ...string) {
	if in.DryRun {
		return
	}
	for _, path := range paths {
		if err := RemovePending(filepath.Split(resolved(path))); err != nil {
			in.Report.Warn("Cannot remove what an earlier run left: " + err.Error())
		}
	}
}

func countContainers(n int) string {
	if n == 1 {
		return "1 running container"
	}
	return fmt.Sprintf("%d running containers", n)
}
