// Package wrapper is the binary under the name of another plugin: it runs the
// real one, and adds what that lacks.
package wrapper

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/entry/cni"
	"ip-masq/pkg/internal/rules/backend"
)

// Wraps reports whether a link of that name makes us a wrapper.
func Wraps(name string) bool {
	return slices.Contains([]backend.Plugin{backend.Bridge, backend.Portmap, backend.Firewall}, backend.Plugin(name))
}

// Main runs the wrapper for the plugin of that name and returns the exit status.
func Main(name string) int {
	err := wrap(name)
	if err == nil {
		return 0
	}
	if exit, said := errors.AsType[*exec.ExitError](err); said {
		return max(exit.ExitCode(), 1)
	}
	if os.Getenv("CNI_COMMAND") == "" {
		fmt.Fprintln(os.Stderr, err)
	} else if coded, ok := errors.AsType[*types.Error](cni.Coded(err)); ok {
		_ = coded.Print()
	}
	return 1
}

func wrap(name string) error {
	path, err := findReal(name)
	if err != nil {
		return err
	}
	if command := os.Getenv("CNI_COMMAND"); command == "" || command == "VERSION" {
		return syscall.Exec(path, append([]string{path}, os.Args[1:]...), os.Environ())
	}
	stdin, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	inner := plugin{name: backend.Plugin(name), path: path}
	if inner.name == backend.Bridge {
		return wrapBridge(inner, stdin)
	}
	return wrapFollower(inner, stdin)
}

// findReal looks along CNI_PATH, and for a call that has none, as Nomad's
// fingerprint, beside our folder and in the usual places.
func findReal(name string) (string, error) {
	dirs := filepath.SplitList(os.Getenv("CNI_PATH"))
	home := filepath.Dir(os.Args[0])
	if i := slices.IndexFunc(dirs, func(dir string) bool { return filepath.Clean(dir) == home }); i >= 0 {
		dirs = dirs[i+1:]
	}
	if command := os.Getenv("CNI_COMMAND"); command == "" || command == "VERSION" {
		dirs = append(dirs, filepath.Join(home, "..", "bin"), "/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni")
	}
	self, _ := os.Stat("/proc/self/exe")
	for _, dir := range dirs {
		path := filepath.Join(dir, name)
		info, err := os.Stat(path)
		if err != nil || info.IsDir() || info.Mode()&0o111 == 0 || os.SameFile(info, self) {
			continue
		}
		// Another copy of us would only add a second set of the same rules.
		if target, _ := filepath.EvalSymlinks(path); filepath.Base(target) != "ip-masq" {
			return path, nil
		}
	}
	return "", types.NewError(types.ErrInvalidEnvironmentVariables, fmt.Sprintf("the real %s plugin does not follow the wrapper in CNI_PATH %q", name, os.Getenv("CNI_PATH")),
		`list its folder after the wrapper's in CNI_PATH, as in cni_path = "/opt/cni/ip-masq:/opt/cni/bin"`)
}

// plugin is the real one.
type plugin struct {
	name backend.Plugin
	path string
	// env holds variables to set or replace.
	env []string
}

// run returns the plugin's result. If it fails, its error has been passed on.
func (p plugin) run(stdin []byte) ([]byte, error) {
	stdout, err := p.runQuietly(stdin)
	if _, failed := errors.AsType[*exec.ExitError](err); failed {
		_, _ = os.Stdout.Write(stdout)
	}
	return stdout, err
}

func (p plugin) runQuietly(stdin []byte) ([]byte, error) {
	cmd := exec.Command(p.path)
	cmd.Stdin, cmd.Stderr, cmd.Env = bytes.NewReader(stdin), os.Stderr, append(os.Environ(), p.env...)
	// A runtime that kills us on a time-out means to stop the plugin.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd.Output()
}

// pass runs the plugin with nothing added.
func (p plugin) pass(stdin []byte) error {
	stdout, err := p.run(stdin)
	if err == nil {
		_, err = os.Stdout.Write(stdout)
	}
	return err
}

// fields is a plugin's configuration, each value as it was written.
type fields map[string]json.RawMessage

// only returns the JSON object of some keys.
func (f fields) only(keys ...string) []byte {
	kept := fields{}
	for _, key := range keys {
		if value, found := f[key]; found {
			kept[key] = value
		}
	}
	return kept.encode()
}

func (f fields) encode() []byte {
	data, _ := json.Marshal(f) // the values came from valid JSON
	return data
}
