package oldiptables

import (
	"strconv"
	"strings"
)

const forever = -1

func isRestore(program string) bool { return strings.HasSuffix(program, "-restore") }

func isWait(arg string) bool {
	return arg == "--wait" || strings.HasPrefix(arg, "--wait=") || strings.HasPrefix(arg, "-w")
}

func isWaitInterval(arg string) bool { return arg == "--wait-interval" || arg == "-W" }

// waitSeconds reads the wait option at the start of args: -w, -w5, -w 5,
// --wait=5 and so on. It also returns how many words the option takes up.
func waitSeconds(args []string) (seconds, words int) {
	if seconds, err := strconv.Atoi(strings.TrimLeft(args[0], "-wait=")); err == nil {
		return seconds, 1
	}
	if len(args) > 1 {
		if seconds, err := strconv.Atoi(args[1]); err == nil {
			return seconds, 2
		}
	}
	return forever, 1
}
