// Package oldiptables makes today's iptables-legacy behave like a release that
// distributions no longer ship: its lock, its options and its messages. It
// keeps a journal of the calls, and supplies a rival writer.
package oldiptables

import (
	"fmt"
	"slices"
	"strings"
)

// Release is a version of iptables.
type Release string

// Releases holds the versions that the shim can be, oldest first.
var Releases = []Release{"1.4.21", "1.6.0", "1.6.1", "1.6.2"}

func (r Release) before(other Release) bool {
	return slices.Index(Releases, r) < slices.Index(Releases, other)
}

// RestoreLocks reports whether iptables-restore takes the lock by itself.
func (r Release) RestoreLocks() bool { return !r.before("1.6.2") }

func (r Release) lock() Locks {
	if r.before("1.6.0") {
		return Locks{Socket: true}
	}
	return Locks{File: true}
}

// reading is what a release makes of a command line.
type reading struct {
	// args go to the real program.
	args []string
	// takes is the lock to take first, and patience how many seconds to wait
	// for it; forever if negative.
	takes    Locks
	patience int
	// complaint goes to stderr. The command still runs unless status is set.
	complaint string
	status    int
	// version says to print the version and do nothing else.
	version bool
}

func (r Release) read(program string, args []string) reading {
	switch {
	case strings.HasSuffix(program, "-save"):
		return readSave(program, args)
	case isRestore(program) && !r.RestoreLocks():
		return readOldRestore(program, args)
	default:
		return r.readCommand(program, args)
	}
}

func (r Release) readCommand(program string, args []string) reading {
	result := reading{takes: r.lock()}
	refuse := func(format string, values ...any) reading {
		return reading{status: 2, complaint: fmt.Sprintf(format, values...) +
			fmt.Sprintf("\nTry `%[1]s -h' or '%[1]s --help' for more information.", program)}
	}
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--version" || arg == "-V":
			return reading{version: true}
		case isWait(arg):
			seconds, words := waitSeconds(args[i:])
			if seconds >= 0 && r.before("1.6.0") {
				return refuse("Bad argument `%d'", seconds)
			}
			result.patience = seconds
			i += words - 1
		case isWaitInterval(arg) && r.before("1.6.1"), arg == "--random-fully" && r.lacksRandomFully(args):
			return refuse("%s v%s: unknown option %q", program, r, arg)
		case isWaitInterval(arg):
			i++
		default:
			result.args = append(result.args, arg)
		}
	}
	// 1.6.1 counts down from zero without ever meeting it.
	if r == "1.6.1" && result.patience == 0 {
		result.patience = forever
	}
	return result
}

// readOldRestore only warns of an option that it does not know, and so takes
// the option's value for the name of its input.
func readOldRestore(program string, args []string) reading {
	var result reading
	for _, arg := range args {
		if isWait(arg) || isWaitInterval(arg) || arg == "--version" || arg == "-V" {
			result.complaint = unknownOption(program, arg)
			continue
		}
		result.args = append(result.args, arg)
	}
	return result
}

func readSave(program string, args []string) reading {
	for _, arg := range args {
		if arg == "--version" || arg == "-V" {
			return reading{complaint: unknownOption(program, arg)}
		}
	}
	return reading{args: args}
}

// lacksRandomFully looks at a rule's target, because SNAT had the option two
// releases before MASQUERADE.
func (r Release) lacksRandomFully(rule []string) bool {
	return r.before("1.6.0") || r.before("1.6.2") && slices.Contains(rule, "MASQUERADE")
}

// checkScript returns restore's complaint about its input, if it has one.
func (r Release) checkScript(program, script string) string {
	for i, line := range strings.Split(script, "\n") {
		if rule := strings.Fields(line); slices.Contains(rule, "--random-fully") && r.lacksRandomFully(rule) {
			return fmt.Sprintf("%s v%s: unknown option \"--random-fully\"\nError occurred at line: %d", program, r, i+1)
		}
	}
	return ""
}

func unknownOption(program, option string) string {
	if strings.HasPrefix(option, "--") {
		return fmt.Sprintf("%s: unrecognized option '%s'", program, option)
	}
	return fmt.Sprintf("%s: invalid option -- '%c'", program, option[1])
}
