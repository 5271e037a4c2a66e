package install

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/adopt"
)

// leave is a list that Uninstall takes our entry out of, if it has one.
type leave struct {
	conflist.File
	network network
	dataDir string
	// namesake is a list that keeps our entry under the same network name, and so the records, or "".
	namesake string
}

// Uninstall removes the entries, then the rules and records, and the binary last
// and only when no runtime can call it again: a missing plugin fails a DEL.
// Every network is checked before any is changed.
func (in Installer) Uninstall() error {
	if wasGateway, err := in.releaseGateway(); err != nil || wasGateway && len(in.Layout.Paths()) == 0 {
		return err
	}
	files, err := in.chooseToLeave()
	if err != nil {
		return err
	}
	staying := in.othersWithEntry(files)
	leaves := make([]leave, len(files))
	for i, file := range files {
		leaves[i], err = in.planLeave(file, staying)
		if err != nil {
			return err
		}
	}
	if err := in.removeEntries(leaves); err != nil {
		return err
	}
	for i, l := range leaves {
		isDone := func(other leave) bool { return other.Name() == l.Name() && other.dataDir == l.dataDir }
		if slices.ContainsFunc(leaves[:i], isDone) {
			continue
		}
		if l.namesake != "" {
			in.Report.Note(fmt.Sprintf("Keeping the rules of the network %q: %s has that name too.", l.Name(), l.namesake))
		} else if err := in.release(l.network); err != nil {
			return err
		}
	}
	return in.removeBinary(leaves, staying)
}

// releaseGateway clears a node that is a gateway with no network of ours in sight.
func (in Installer) releaseGateway() (wasOne bool, err error) {
	if len(in.Conflists) > 0 {
		return false, nil
	}
	n := node.Open(cmp.Or(in.DataDir, config.DefaultDataDir), in.Log)
	networks, err := n.BareGateways()
	if len(networks) == 0 {
		return false, err
	}
	in.Report.Note("The next sync makes this node a gateway again, unless the files in " + config.DefaultConfigPath + " change.")
	return true, in.change("Removing the gateway's devices, routes and rules", "", func() (err error) {
		for _, network := range networks {
			err = errors.Join(err, n.Release(network))
		}
		return err
	})
}

// chooseToLeave takes lists with no entry too, so that a second run can finish
// what the first had to leave.
func (in Installer) chooseToLeave() (chosen []conflist.File, err error) {
	var files []conflist.File
	switch {
	case len(in.Conflists) > 0:
		files, err = in.readAllNamed()
	case in.All:
		files, err = in.readEvery()
	default:
		files, err = in.findInstalled()
	}
	for _, file := range files {
		// A run that was killed leaves both a lone plugin's file and our list.
		if list, err := conflist.Read(listPath(file.Path)); err == nil && isLoneFile(file) && list.Name() == file.Name() && list.Entry().Exists() {
			file = list
		}
		for _, list := range in.relatives(file) {
			if !slices.ContainsFunc(chosen, list.Is) {
				chosen = append(chosen, list)
			}
		}
	}
	return chosen, err
}

// relatives returns each file of a network that an install may have written.
func (in Installer) relatives(file conflist.File) []conflist.File {
	related := append([]conflist.File{file}, file.IstioSources()...)
	if wrapper, lists := in.family(file); len(lists) > 0 {
		related = append([]conflist.File{wrapper}, lists...)
	}
	for _, list := range related {
		if inUse, ok := conflist.CopyOf(list.Path); ok {
			related = append(related, inUse)
		}
		if original, ok := list.Original(); ok && original.Entry().Exists() {
			related = append(related, original)
		}
	}
	return related
}

// findInstalled falls back on the file that Install would choose.
func (in Installer) findInstalled() ([]conflist.File, error) {
	if installed := in.othersWithEntry(nil); len(installed) > 0 {
		return installed[:1], nil
	}
	first, err := in.findFirst()
	if err != nil {
		return nil, err
	}
	return []conflist.File{first}, nil
}

// othersWithEntry searches the usual folders, and those of files.
func (in Installer) othersWithEntry(files []conflist.File) (others []conflist.File) {
	for _, file := range in.Layout.Files(dirsOf(files)...) {
		for _, list := range append([]conflist.File{file}, file.DefaultNetwork()...) {
			if list.Entry().Exists() && !slices.ContainsFunc(files, list.Is) {
				others = append(others, list)
			}
		}
	}
	return others
}

func dirsOf(files []conflist.File) (dirs []string) {
	for _, file := range files {
		dirs = append(dirs, filepath.Dir(file.Path))
	}
	return dirs
}

func (in Installer) planLeave(file conflist.File, staying []conflist.File) (leave, error) {
	if _, err := file.WithoutEntry(); err != nil {
		return leave{}, err
	}
	dataDir, err := in.dataDirOf(file.List)
	if err != nil {
		return leave{}, err
	}
	l := leave{File: file, network: in.openNetwork(dataDir, file.List), dataDir: dataDir}
	if i := slices.IndexFunc(staying, func(other conflist.File) bool { return other.Name() == file.Name() }); i >= 0 {
		l.namesake = staying[i].Path
		return l, nil
	}
	return l, in.checkWayOut(l.network)
}

// checkWayOut refuses to leave containers with nothing that masquerades them.
func (in Installer) checkWayOut(n network) error {
	known, err := n.node.Inventory()
	if err != nil {
		return err
	}
	cached, err := adopt.ReadCache(in.Layout.Results)
	if err != nil {
		return err
	}
	var stranded []string
	var example *records.Record
	for _, r := range known.Live {
		if r.Network != n.list.Name() || r.Wrapped {
			continue
		}
		// What counts is the conflist of its ADD; today's may have gained ipMasq since.
		startedWith := n.list
		if i := slices.IndexFunc(cached, func(c adopt.Container) bool { return c.Attachment == r.Attachment }); i >= 0 {
			if then, err := conflist.Parse(n.list.Path, cached[i].StartedWith); err == nil {
				startedWith = then
			}
		}
		if behind := (conflist.File{List: startedWith}).DefaultNetwork(); len(behind) > 0 {
			startedWith = behind[0].List
		}
		if !startedWith.Main().Masquerades() && startedWith.Main().NoEffect() == "" {
			stranded = append(stranded, names.ShortID(r.ContainerID))
			example = r
		}
	}
	if len(stranded) == 0 || n.isServed(example) {
		return nil
	}
	loss := fmt.Sprintf("%s (%s) would lose their way out: no other plugin masquerades them",
		countContainers(len(stranded)), firstFew(stranded))
	if in.Force {
		in.Report.Warn(loss + ".")
		return nil
	}
	return fmt.Errorf("%s. Stop them first, or add --force if something else on this node does", loss)
}

// isServed asks under the policy of one of the network's containers, and stores nothing.
func (n network) isServed(r *records.Record) bool {
	rev, err := n.policies.Of(r)
	if err != nil {
		return false
	}
	status, err := adopt.Network{List: n.list, Node: n.node}.AskServed(nil, rev.Settings, true)
	return err == nil && status.Served
}

func firstFew(names []string) string {
	const shown = 5
	if len(names) > shown {
		names = append(names[:shown:shown], "...")
	}
	return strings.Join(names, ", ")
}

// removeEntries takes the copies last, so that a second run finds all that a killed one has left.
func (in Installer) removeEntries(leaves []leave) error {
	var copies []leave
	for _, l := range leaves {
		if l.IsCopy() {
			copies = append(copies, l)
			continue
		}
		if err := errors.Join(in.removeEntry(l.File), in.removeCiliumBackup(l)); err != nil {
			return err
		}
	}
	for _, l := range copies {
		if err := in.removeCopy(l); err != nil {
			return err
		}
	}
	for _, l := range leaves {
		if err := in.forgetOriginals(l.dataDir); err != nil {
			return err
		}
	}
	return nil
}

func (in Installer) removeEntry(file conflist.File) error {
	in.removePending(file.Path)
	for _, plugin := range file.Plugins() {
		if plugin.Type() != pluginType || plugin.Path == file.Path {
			continue
		}
		// A drop-in is its owner's work, so it is only put where runtimes skip it.
		aside := plugin.Path + ".uninstalled"
		if err := in.change("Renaming the drop-in "+plugin.Path+" to "+filepath.Base(aside), "", func() error { return os.Rename(plugin.Path, aside) }); err != nil {
			return err
		}
	}
	file, err := current(file)
	if err != nil {
		return err
	}
	edited, err := file.WithoutEntry()
	if err != nil {
		return err
	}
	if edited.Text == file.Text {
		return nil
	}
	text := fmt.Sprintf("Removing ip-masq from the network %q in %s", file.Name(), file.Path)
	for _, extension := range conflist.LoneExtensions() {
		lone := strings.TrimSuffix(file.Path, filepath.Ext(file.Path)) + extension
		kept, err := os.ReadFile(lone + keptSuffix)
		if err != nil && isListOf(file.Path, lone) {
			// An earlier run was killed between its two steps.
			return in.change("Removing "+file.Path+", since "+filepath.Base(lone)+" is back", "", func() error { return os.Remove(file.Path) })
		}
		if err != nil {
			continue
		}
		if Exists(lone) || !isListOf(file.Path, lone+keptSuffix) {
			in.Report.Note(fmt.Sprintf("%s stays a list, because the network has been edited since. Its old form is %s.", file.Path, lone+keptSuffix))
			continue
		}
		diff := unifiedDiff(file.Path, file.Text, lone, string(kept))
		return in.change(text+", which becomes "+filepath.Base(lone)+" again", diff, func() error {
			if err := os.Rename(lone+keptSuffix, lone); err != nil {
				return err
			}
			return os.Remove(file.Path)
		})
	}
	diff := unifiedDiff(file.Path, file.Text, file.Path, edited.Text)
	return in.change(text, diff, func() error { return writeAs(file, file.Path, edited.Text) })
}

func (in Installer) release(n network) error {
	known, err := n.node.Inventory()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(known.Records, func(r *records.Record) bool { return r.Network == n.list.Name() && !r.Wrapped }) {
		in.Report.Change(fmt.Sprintf("Removing the rules and records of the network %q", n.list.Name()), "")
	}
	if in.DryRun {
		return nil
	}
	// With no record too, since rules can outlive theirs.
	return n.node.Release(n.list.Name())
}
