package oldiptables

import (
	"bytes"
	"fmt"
	"os/exec"
	"time"
)

// rivalWindow is how long the rival keeps a table that it has read before it
// writes it back.
const rivalWindow = 10 * time.Millisecond

// runRival rewrites the legacy tables again and again, under the locks, as a
// firewall manager does. It changes nothing in them, so no spec sees it, but it
// undoes whatever an unlocked writer does in between.
func runRival(folder Folder) error {
	env, err := privateLockEnv()
	if err != nil {
		return err
	}
	for {
		for _, tool := range []string{"iptables", "ip6tables"} {
			locks, err := BothLocks.take(forever)
			if err != nil {
				return err
			}
			started := time.Now()
			wrote, err := rewrite(tool, env)
			locks.release()
			if wrote {
				err = folder.record(Call{Program: RivalName, Args: []string{tool}})
			}
			if err != nil {
				return err
			}
			// The locks are not fair, so leave them free for most of the time.
			time.Sleep(rivalWindow + 4*time.Since(started))
		}
	}
}

func rewrite(tool string, env []string) (wrote bool, err error) {
	save := exec.Command(realBinary, tool+"-save", "--counters")
	tables, err := save.Output()
	if err != nil {
		return false, fmt.Errorf("%s-save: %w", tool, err)
	}
	if len(tables) == 0 {
		return false, nil
	}
	time.Sleep(rivalWindow)
	// The kernel refuses a write that an unlocked one has overtaken.
	const tries = 10
	var out []byte
	for range tries {
		restore := exec.Command(realBinary, tool+"-restore", "--counters")
		restore.Stdin, restore.Env = bytes.NewReader(tables), env
		if out, err = restore.CombinedOutput(); err == nil {
			return true, nil
		}
	}
	return false, fmt.Errorf("%s-restore: %w: %s", tool, err, out)
}
