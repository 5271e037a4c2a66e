package install

import (
	"cmp"
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/records"
)

// Undo uninstalls from just the networks that Install would choose, however
// often it is repeated, and then removes the dataDir if nothing uses it.
func (in Installer) Undo() error {
	if len(in.Conflists) == 0 && !in.All {
		if len(in.Layout.Paths()) == 0 {
			return in.removeData(nil)
		}
		first, err := in.findFirst()
		if err != nil {
			return err
		}
		in.Conflists = []string{first.Path}
	}
	if err := in.Uninstall(); err != nil {
		return err
	}
	var users []string
	for _, file := range in.othersWithEntry(nil) {
		users = append(users, file.Path)
	}
	return in.removeData(users)
}

func (in Installer) removeData(users []string) error {
	dir := filepath.Clean(cmp.Or(in.DataDir, config.DefaultDataDir))
	all, unreadable, err := records.Store{Dir: dir}.All()
	if err != nil {
		return err
	}
	if len(users)+len(all)+len(unreadable) > 0 {
		in.Report.Note("Keeping " + dir + ": another network uses it.")
		return nil
	}
	// A folder that the operator named may hold more than our files.
	if dir != config.DefaultDataDir {
		return facts.Store{Dir: dir}.Cluster().Remove()
	}
	return os.RemoveAll(dir)
}
