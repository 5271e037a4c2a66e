// Package nerdctl finds the name of a container that nerdctl started. It tells
// a plugin the container's hostname, but keeps the name in its own folder.
package nerdctl

import (
	"encoding/json"
	"io/fs"
	"os"
	"path"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/config"
)

const (
	dataRoot    = "/var/lib/nerdctl"
	hostnameArg = "NERDCTL_CNI_DHCP_HOSTNAME"
)

// Identity returns the containerd namespace and the name, or failing that a
// hostname that the user chose. It is zero if neither is known.
func Identity(containerID string, c config.Container) config.Identity {
	return identity(os.DirFS(dataRoot), containerID, c.Args[hostnameArg])
}

func identity(root fs.FS, containerID, hostname string) config.Identity {
	namespace, id, ok := names.SplitNerdctlID(containerID)
	if ok {
		if name := storedName(root, namespace, id); name != "" {
			return config.Identity{Namespace: namespace, Name: name}
		}
	}
	// The default hostname is the short ID.
	if hostname == "" || hostname == names.ShortID(containerID) {
		return config.Identity{}
	}
	return config.Identity{Namespace: namespace, Name: hostname}
}

// storedName reads the file that nerdctl keeps while a container runs. The
// root has a folder for each containerd socket.
func storedName(root fs.FS, namespace, id string) string {
	stores, _ := fs.ReadDir(root, ".")
	for _, store := range stores {
		data, _ := fs.ReadFile(root, path.Join(store.Name(), "etchosts", namespace, id, "meta.json"))
		var meta struct{ ID, Name string }
		if json.Unmarshal(data, &meta) == nil && meta.ID == id {
			return meta.Name
		}
	}
	return ""
}
