package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"time"

	"ip-masq/pkg/internal/input/conflist"
)

// FollowOriginals is for an ADD or a DEL, which stands in for an agent that is
// away. It fails neither. While nothing changes it costs a stat for each copy.
func FollowOriginals(dataDir string, log *slog.Logger) {
	noted := readOriginals(dataDir)
	if !slices.ContainsFunc(noted, notedOriginal.hasChanged) {
		return
	}
	if err := followNoted(dataDir, noted, log); err != nil {
		log.Warn("cannot refresh the conflist's copy; the next call tries again", "error", err)
	}
}

func followNoted(dataDir string, noted []notedOriginal, log *slog.Logger) error {
	announce := func(text string, apply func() error) error {
		log.Info(text)
		return apply()
	}
	var followed []notedOriginal
	for _, original := range noted {
		file, err := conflist.Read(conflist.CopyPath(original.path))
		if err != nil || !file.IsCopy() {
			continue
		}
		// The stamp comes first, so that a change from here on shows at the next call.
		original.path = cmp.Or(file.OriginalPath(), original.path)
		original.stamp = stampOf(original.path)
		if err := follow(file, announce); err != nil {
			return err
		}
		if Exists(file.Path) {
			followed = append(followed, original)
		}
	}
	return writeOriginals(dataDir, followed)
}

// followOriginals is FollowOriginals for every copy that an Install could meet.
func (in Installer) followOriginals() error {
	announce := func(text string, apply func() error) error { return in.change(text, "", apply) }
	for _, file := range in.Layout.Copies(in.namedDirs()...) {
		if err := follow(file, announce); err != nil {
			return err
		}
	}
	return nil
}

// follow refreshes or removes a copy whose original has changed or gone.
func follow(old conflist.File, change func(text string, apply func() error) error) error {
	if old.IsCurrent() {
		return nil
	}
	remove := func(reason string) error {
		return change(fmt.Sprintf("Removing the copy %s: %s", old.Path, reason), func() error { return removeIfThere(old.Path) })
	}
	path := awaitOriginal(old)
	if path == "" {
		return remove("its original is gone")
	}
	original, err := conflist.Read(path)
	if err != nil {
		return nil // its owner may be halfway through it, and the copy still works
	}
	fresh, err := original.Copy(old.Added()...)
	if err == nil {
		err = fresh.Check()
	}
	if err != nil {
		return remove(path + " cannot take ip-masq any more: " + err.Error())
	}
	if fresh.Text == old.Text {
		return nil
	}
	return change(fmt.Sprintf("Refreshing the copy %s from %s", old.Path, path), func() error { return writeAs(old, old.Path, fresh.Text) })
}

// awaitOriginal allows for an owner that deletes its file before it writes the new one.
func awaitOriginal(file conflist.File) string {
	const patience, pause = 500 * time.Millisecond, 20 * time.Millisecond
	for start := time.Now(); ; time.Sleep(pause) {
		if path := file.OriginalPath(); path != "" || time.Since(start) > patience {
			return path
		}
	}
}

func removeIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
