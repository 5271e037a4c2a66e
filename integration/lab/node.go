package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"ip-masq/integration/lab/oldkernel"
)

// The product's default folders. Each node has its own.
const (
	DataDir   = "/var/lib/cni/ip-masq"
	PolicyDir = "/etc/cni/ip-masq.d"
)

// ShimVariable names the environment variable whose value, a folder, comes
// first on the PATH of every node. A program in it named on-boot is started
// with each node, and runs until the node halts.
const ShimVariable = "IP_MASQ_LAB_SHIM"

// Node is a container host with its own network and mount namespaces. Its
// methods may be called from several goroutines, except Reboot and Close.
type Node struct {
	*Host
	// Outside answers for every address beyond the uplinks.
	Outside *Host
	// Dir is a folder on disk that has the same path inside and outside the
	// node. It outlasts Reboot, and Close removes it.
	Dir string
	// Binary is the path of ip-masq.
	Binary string
	// Path is the PATH of everything that runs in the node.
	Path []string
	// CNIPath is where plugins are looked for.
	CNIPath []string
	// NoCensus keeps whatever runs in the node from listing the addresses of
	// other namespaces, as a kernel before Linux 4.20 does.
	NoCensus bool

	mounts         *os.File
	noCommentMatch bool

	mutex      sync.Mutex
	containers []*Host
	processes  []*Process
}

// NewNode boots a node on whose PATH `iptables` is the given variant.
func NewNode(iptables Variant) (*Node, error) {
	root, err := Checkout()
	if err != nil {
		return nil, err
	}
	// Unlike /tmp, /var/tmp is a real disk on every distribution.
	dir, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "ip-masq-lab-")
	if err != nil {
		return nil, err
	}
	n := &Node{
		Dir:     dir,
		Binary:  filepath.Join(root, "bin/ip-masq"),
		Path:    slices.Concat(filepath.SplitList(os.Getenv(ShimVariable)), []string{filepath.Join(dir, "alternatives")}, systemPath),
		CNIPath: []string{filepath.Join(root, "bin"), filepath.Join(root, "bin/plugins")},
	}
	if err := errors.Join(n.UseIptables(iptables), n.boot()); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// Checkout returns the nearest folder above the working one that has a go.mod.
func Checkout() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("no go.mod above the working folder; run this inside the ip-masq checkout")
}

func (n *Node) boot() (err error) {
	if n.Outside, err = newHost("outside", nil); err != nil {
		return err
	}
	n.Host, err = newHost("node", func() (err error) {
		n.mounts, err = enterNewMounts(filepath.Join(n.Dir, "disk"))
		return err
	})
	if err != nil {
		return err
	}
	n.outside = n.Outside
	if err := connect(n.Host, n.Outside); err != nil {
		return fmt.Errorf("connecting the node to the outside: %w", err)
	}
	if n.noCommentMatch {
		if err := n.RemoveCommentMatch(); err != nil {
			return err
		}
	}
	if hook, err := lookPath("on-boot", filepath.SplitList(os.Getenv(ShimVariable))); err == nil {
		if _, err := n.Start(Command{Args: []string{hook}}); err != nil {
			return err
		}
	}
	return n.Outside.Listen(Port)
}

func (n *Node) halt() error {
	for _, p := range n.processes {
		p.Kill()
	}
	var errs []error
	for _, h := range append(n.containers, n.Host, n.Outside) {
		if h != nil {
			errs = append(errs, h.close())
		}
	}
	if n.mounts != nil {
		errs = append(errs, n.mounts.Close())
	}
	n.processes, n.containers, n.mounts = nil, nil, nil
	return errors.Join(errs...)
}

// Reboot ends all containers and processes without a DEL. It keeps /etc/cni,
// /var/lib/cni and Dir; the rules, /run and the boot ID are new.
func (n *Node) Reboot() error {
	if err := n.halt(); err != nil {
		return err
	}
	return n.boot()
}

// Close removes the node and everything in it.
func (n *Node) Close() error {
	return errors.Join(n.halt(), os.RemoveAll(n.Dir))
}

// Do runs f with the node's network and files. Processes that f starts
// inherit both; goroutines do not.
func (n *Node) Do(f func() error) error {
	return n.Host.Do(func() error {
		if err := enterMounts(n.mounts); err != nil {
			return err
		}
		if n.NoCensus {
			if err := oldkernel.RefuseStrictChecking(); err != nil {
				return err
			}
		}
		return f()
	})
}

// WriteFile replaces a file in the node in one step, making its folder. The
// file is executable, so it may be a script.
func (n *Node) WriteFile(path, content string) error {
	return n.Do(func() error {
		dir, name := filepath.Split(path)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		temporary := filepath.Join(dir, "."+name)
		if err := os.WriteFile(temporary, []byte(content), 0o755); err != nil {
			return err
		}
		return os.Rename(temporary, path)
	})
}

// ReadFile returns the content of a file in the node.
func (n *Node) ReadFile(path string) (string, error) {
	var content []byte
	err := n.Do(func() (err error) {
		content, err = os.ReadFile(path)
		return err
	})
	return string(content), err
}

// Glob returns the paths in the node that match pattern.
func (n *Node) Glob(pattern string) (paths []string, err error) {
	err = n.Do(func() (err error) {
		paths, err = filepath.Glob(pattern)
		return err
	})
	return paths, err
}
