package wrapper

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

// realPathVariable gives the stand-in for iptables the PATH that hides it.
const realPathVariable = "IP_MASQ_REAL_PATH"

// wrapCommenter runs portmap or firewall, which fail without xt_comment.
func wrapCommenter(inner plugin, stdin []byte) error {
	var conf fields
	if json.Unmarshal(stdin, &conf) != nil {
		return inner.pass(stdin)
	}
	i, err := invocation(conf)
	if err != nil {
		return inner.pass(stdin)
	}
	// Where we cannot tell, the plugin's own error is the better one.
	if works, err := i.Node.HasComments(); works || err != nil {
		return inner.pass(stdin)
	}

	dir, err := standIns(i.DataDir)
	if err != nil {
		return fmt.Errorf("making an iptables that drops comments: %w", err)
	}
	inner.env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), realPathVariable + "=" + strings.Join(xtables.SearchPath(), ":")}
	chain, command := foreign.ChainName(foreign.Portmap, i.Name, i.ContainerID), os.Getenv("CNI_COMMAND")
	if inner.name == foreign.Portmap && command == "ADD" && i.HasPortMappings {
		if err := i.Node.NoteChain(chain, i.Attachment()); err != nil {
			return err
		}
	}
	if err := inner.pass(stdin); err != nil {
		return err
	}
	// Without its port mappings, portmap's DEL leaves the chain for the sweep.
	if inner.name == foreign.Portmap && command == "DEL" && i.HasPortMappings {
		warn("cannot update the mapping file", i.Node.NoteChain(chain, names.Attachment{}))
	}
	return nil
}

// standIns returns a folder in which iptables and ip6tables are links to us.
func standIns(dataDir string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(dataDir, "no-comments")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	for _, f := range plan.Families() {
		link := filepath.Join(dir, xtables.Command(f))
		if target, _ := os.Readlink(link); target == self || xtables.LookPath(xtables.Command(f)) == "" {
			continue
		}
		temp := fmt.Sprintf("%s.%d", link, os.Getpid())
		if err := os.Symlink(self, temp); err != nil {
			return "", err
		}
		if err := os.Rename(temp, link); err != nil {
			return "", err
		}
	}
	return dir, nil
}

// IsStandIn reports whether a wrapped plugin has started us as its iptables.
func IsStandIn(name string) bool {
	return (name == "iptables" || name == "ip6tables") && os.Getenv(realPathVariable) != ""
}

// StandIn becomes the real iptables, less any comment match. It returns only if it cannot.
func StandIn(name string) int {
	_ = os.Setenv("PATH", os.Getenv(realPathVariable))
	_ = os.Unsetenv(realPathVariable)
	path := xtables.LookPath(name)
	err := syscall.Exec(path, append([]string{path}, withoutComments(os.Args[1:])...), os.Environ())
	fmt.Fprintf(os.Stderr, "ip-masq: running the real %s: %v\n", name, err)
	const cannotRun = 127
	return cannotRun
}

func withoutComments(args []string) []string {
	var kept []string
	for i := 0; i < len(args); i++ {
		isMatch := (args[i] == "-m" || args[i] == "--match") && i+1 < len(args) && args[i+1] == "comment"
		if isMatch || args[i] == "--comment" {
			i++
		} else {
			kept = append(kept, args[i])
		}
	}
	return kept
}
