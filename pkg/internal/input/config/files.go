package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/policy"
)

// kubeletData is the link that kubelet swaps to update a mounted ConfigMap.
const kubeletData = "..data"

// File is a policy file's name and bytes.
type File struct {
	Name string
	Data []byte
	// Missing marks a path that configPaths names and that does not exist.
	Missing bool
}

// ReadFiles returns the files at paths, and those in folders at paths, in the
// order of their base names.
func ReadFiles(paths []string) (files []File, err error) {
	// A file may vanish between the listing and the read, as all of a
	// ConfigMap's do when kubelet updates it.
	const attempts = 3
	for range attempts {
		var c collector
		if err = c.addAll(paths); err == nil {
			slices.SortStableFunc(c.files, func(a, b File) int { return strings.Compare(filepath.Base(a.Name), filepath.Base(b.Name)) })
			return c.files, nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return nil, unreadable(err)
}

// ReadFile returns one file of any name, within the size limit.
func ReadFile(name string) (File, error) {
	opened, err := os.Open(name)
	if err != nil {
		return File{}, unreadable(err)
	}
	defer func() { _ = opened.Close() }()
	return ReadStream(name, opened)
}

// ReadStream is ReadFile for what is open already.
func ReadStream(name string, stream io.Reader) (File, error) {
	var c collector
	if err := c.read(name, stream, 0); err != nil {
		return File{}, unreadable(err)
	}
	return c.files[0], nil
}

func unreadable(err error) error {
	var pathErr *fs.PathError
	if !errors.As(err, &pathErr) {
		return err
	}
	return &Error{
		Origin: policy.Origin{File: pathErr.Path}, Kind: refusal.Unreadable,
		Message: "cannot be read: " + pathErr.Err.Error(), Remedy: "check its name, its permissions and where it links to",
	}
}

type collector struct {
	files []File
	bytes int
}

func (c *collector) addAll(paths []string) error {
	for _, path := range paths {
		err := c.add(path, path, true)
		if errors.Is(err, errAbsent) {
			if err = nil; path != DefaultConfigPath {
				c.files = append(c.files, File{Name: path, Missing: true})
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errAbsent = errors.New("nothing is at this path")

// add reads the file at path under name. It enters a folder only if configPaths
// itself named it.
func (c *collector) add(name, path string, named bool) error {
	if slices.ContainsFunc(c.files, func(f File) bool { return f.Name == name }) {
		return nil
	}
	// Opening a named pipe would otherwise wait for a writer.
	opened, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if named && errors.Is(err, fs.ErrNotExist) {
		if _, linkErr := os.Readlink(path); linkErr != nil { // a dangling link is a fault
			return errAbsent
		}
	}
	if err != nil {
		return err
	}
	defer func() { _ = opened.Close() }()
	info, err := opened.Stat()
	switch at := (policy.Origin{File: name}); {
	case err != nil:
		return err
	case info.IsDir() && named:
		return c.addFolder(opened)
	case info.IsDir():
		return nil
	case !info.Mode().IsRegular():
		return invalid(at, "not a regular file", "remove it from configPaths")
	case len(c.files) >= maxFiles:
		return invalid(at, fmt.Sprintf("more than %d policy files", maxFiles), "join them, or name a folder that holds only policy")
	}
	return c.read(name, opened, int(min(info.Size(), MaxBytes)))
}

func (c *collector) read(name string, opened io.Reader, expected int) error {
	data := bytes.NewBuffer(make([]byte, 0, expected+bytes.MinRead))
	if _, err := data.ReadFrom(io.LimitReader(opened, int64(MaxBytes-c.bytes)+1)); err != nil {
		return err
	}
	if c.bytes += data.Len(); c.bytes > MaxBytes {
		return tooLarge(policy.Origin{File: name})
	}
	c.files = append(c.files, File{Name: name, Data: data.Bytes()})
	return nil
}

func (c *collector) addFolder(folder *os.File) error {
	names, err := folder.Readdirnames(-1)
	if err != nil {
		return err
	}
	dir := folder.Name()
	if slices.Contains(names, kubeletData) {
		if err := c.addConfigMap(dir); err != nil {
			return err
		}
		names = slices.DeleteFunc(names, func(name string) bool {
			target, _ := os.Readlink(filepath.Join(dir, name))
			return strings.HasPrefix(target, kubeletData+"/")
		})
	}
	return c.addNames(dir, dir, names)
}

// addConfigMap follows ..data once, so that all files are of one version.
func (c *collector) addConfigMap(dir string) error {
	link := filepath.Join(dir, kubeletData)
	version, err := filepath.EvalSymlinks(link)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(version)
	if err != nil {
		return err
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	// Once the link has moved on, the listing may be of a half-deleted folder.
	if now, _ := filepath.EvalSymlinks(link); now != version {
		return &fs.PathError{Op: "read", Path: version, Err: fs.ErrNotExist}
	}
	return c.addNames(dir, version, names)
}

func (c *collector) addNames(shownDir, dir string, names []string) error {
	for _, name := range names {
		if IsSkipped(name) {
			continue
		}
		if err := c.add(filepath.Join(shownDir, name), filepath.Join(dir, name), false); err != nil {
			return err
		}
	}
	return nil
}

// IsSkipped reports whether a folder's entry is a dot file, or a leftover of an
// editor or a package manager.
func IsSkipped(name string) bool {
	const vimWriteProbe = "4913"
	switch extension := strings.ToLower(filepath.Ext(name)); extension {
	case ".bak", ".backup", ".old", ".orig", ".rej", ".save", ".swp", ".swo", ".tmp", ".rpmnew", ".rpmsave", ".rpmorig":
		return true
	default:
		return strings.HasPrefix(name, ".") || strings.HasPrefix(name, "#") || strings.HasSuffix(name, "~") ||
			strings.HasPrefix(extension, ".dpkg-") || strings.HasPrefix(extension, ".ucf-") || name == vimWriteProbe
	}
}
