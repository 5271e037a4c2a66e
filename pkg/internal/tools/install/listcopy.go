package install

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"

	"ip-masq/pkg/internal/input/conflist"
)

// wantsCopy is true only of the file that a runtime takes first. Others are
// found by their network's name, which a copy would repeat.
func (in Installer) wantsCopy(t target) bool {
	if !in.KeepCopy || t.source || t.wrapper.Path != "" || !t.MayBeCopied() || Exists(conflist.CopyPath(t.Path)) {
		return false
	}
	files := in.Layout.Files(in.namedDirs()...)
	first := slices.IndexFunc(files, func(file conflist.File) bool { return file.Main().Exists() })
	return first >= 0 && files[first].Path == t.Path
}

// placeCopy leaves the original as its owner wrote it.
func (in Installer) placeCopy(j join) (string, error) {
	made, err := j.Copy(j.network.list.Entry())
	if err != nil {
		return "", err
	}
	in.removePending(made.Path)
	text := fmt.Sprintf("Adding ip-masq to the network %q in %s, a copy of %s", j.Name(), made.Path, filepath.Base(j.Path))
	return made.Path, in.change(text, unifiedDiff(j.Path, j.Text, made.Path, made.Text), func() error { return writeAs(j.File, made.Path, made.Text) })
}

// removeCopy comes after the original has lost any entry of ours.
func (in Installer) removeCopy(l leave) error {
	in.removePending(l.Path)
	if err := in.handOverAdded(l.File); err != nil {
		return err
	}
	original, hasOriginal := l.Original()
	switch user := in.metaPluginThatNames(l.File); {
	case user == "" || !hasOriginal:
		return in.change("Removing the copy "+l.Path, "", func() error { return removeIfThere(l.Path) })
	case original.Lone:
		in.Report.Warn(fmt.Sprintf("%s stays, because %s names it. Delete it once that file names %s.", l.Path, user, original.Path))
		return in.removeEntry(l.File)
	default:
		text := fmt.Sprintf("Replacing the copy %s, which %s names, with a link to its original", l.Path, user)
		return in.change(text, "", func() error { return renameio.Symlink(filepath.Base(original.Path), l.Path) })
	}
}

// handOverAdded puts others' entries where they would be, had there been no copy.
func (in Installer) handOverAdded(file conflist.File) error {
	added := slices.DeleteFunc(file.Added(), func(p conflist.Plugin) bool { return p.Type() == pluginType })
	original, ok := file.Original()
	if !ok || len(added) == 0 {
		return nil
	}
	if original.Lone {
		in.Report.Warn(fmt.Sprintf("The entry %q is removed with %s, since %s is not a list of plugins; restart the program that added it.", added[0].Type(), file.Path, original.Path))
		return nil
	}
	edited, err := original.With(added...)
	if err != nil || edited.Text == original.Text {
		return err
	}
	text := fmt.Sprintf("Moving what others have added to %s into %s", file.Path, original.Path)
	return in.change(text, unifiedDiff(original.Path, original.Text, original.Path, edited.Text), func() error { return writeAs(original, original.Path, edited.Text) })
}

// metaPluginThatNames returns the file of a Multus that has taken the copy for its default network, or "".
func (in Installer) metaPluginThatNames(file conflist.File) string {
	wrapper, ok := in.Layout.WrapperOf(file)
	if !ok || len(wrapper.Delegates()) > 0 {
		return ""
	}
	return wrapper.Path
}

// removeCiliumBackup removes a copy that Cilium has put aside, and may yet chain itself to.
func (in Installer) removeCiliumBackup(l leave) error {
	path := conflist.CopyPath(l.Path) + conflist.CiliumBackup
	if !conflist.MentionsUs(path) {
		return nil
	}
	return in.change("Removing "+path, "", func() error { return removeIfThere(path) })
}
