package harness

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const cgroupMount = "/sys/fs/cgroup"

// cgroup is a host's root in one of the machine's hierarchies.
type cgroup struct {
	dir     string
	unified bool
}

// leaf is where the host's own processes live. Under cgroup v2 a group that
// hands controllers to its children may hold no process itself.
func (c cgroup) leaf() string {
	if c.unified {
		return filepath.Join(c.dir, "init")
	}
	return c.dir
}

// makeCgroups makes a group called name in every mounted hierarchy, as close
// to this process's own as it can be, so that the same limits bind it.
func makeCgroups(name string) []cgroup {
	GinkgoHelper()
	memberships, err := os.ReadFile("/proc/self/cgroup")
	Expect(err).NotTo(HaveOccurred())

	var groups []cgroup
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, path := strings.TrimPrefix(fields[1], "name="), fields[2]
		parent := filepath.Join(cgroupMount, controllers, path)
		if controllers == "" {
			parent = unifiedParent(path)
		}
		if !exists(filepath.Join(parent, "cgroup.procs")) {
			continue
		}
		group := cgroup{dir: filepath.Join(parent, name), unified: controllers == ""}
		Expect(os.MkdirAll(group.leaf(), 0o755)).To(Succeed())
		DeferCleanup(func() { Eventually(group.remove, "20s").Should(Succeed()) })
		if controllers == "cpuset" {
			inheritCpuset(group.dir)
		}
		groups = append(groups, group)
	}
	return groups
}

func unifiedParent(own string) string {
	if !exists(filepath.Join(cgroupMount, "cgroup.controllers")) {
		return filepath.Join(cgroupMount, "unified", own)
	}
	// Our own group holds processes, so only a sibling can have controllers.
	return filepath.Join(cgroupMount, filepath.Dir(own))
}

// A new v1 cpuset has no CPUs, and takes no process until it is given some.
func inheritCpuset(dir string) {
	GinkgoHelper()
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), file))
		Expect(err).NotTo(HaveOccurred())
		Expect(os.WriteFile(filepath.Join(dir, file), value, 0)).To(Succeed())
	}
}

// remove removes the group and those that runtimes made below it.
func (c cgroup) remove() error {
	var dirs []string
	err := filepath.WalkDir(c.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	for _, dir := range slices.Backward(dirs) {
		err = errors.Join(err, os.Remove(dir))
	}
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
