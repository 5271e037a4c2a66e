package lab

import (
	"os"
	"path/filepath"
)

// EmptyFolders gives the node its own, empty folder at each path until it is
// rebooted, whether or not the machine has one there.
func (n *Node) EmptyFolders(dirs ...string) error {
	return n.Do(func() error {
		for _, dir := range dirs {
			if err := replaceFolder(dir, filepath.Join(n.Dir, "disk", dir)); err != nil {
				return err
			}
		}
		return nil
	})
}

// HideInstallations covers the usual folders in which the machine may have
// plugins, conflists or podman's settings, and gives the node an /opt/cni.
func (n *Node) HideInstallations() error {
	dirs := []string{"/opt/cni"}
	for _, dir := range []string{
		"/usr/lib/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/local/libexec/cni", "/home/kubernetes",
		"/var/lib/rancher", "/var/lib/containers", "/etc/containers", "/usr/share/containers",
	} {
		if _, err := os.Stat(dir); err == nil {
			dirs = append(dirs, dir)
		}
	}
	return n.EmptyFolders(dirs...)
}
