package agent

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

// Enter makes root this process's root folder. "/" means that it is on the node already.
func Enter(root string) error {
	if root == "/" {
		return nil
	}
	switch err := syscall.Chroot(root); {
	case errors.Is(err, syscall.EPERM):
		return fmt.Errorf("entering %s needs the capability SYS_CHROOT; add it to the container", root)
	case err != nil:
		return fmt.Errorf("entering %s: %w; mount the node's / there", root, err)
	}
	return os.Chdir("/")
}
