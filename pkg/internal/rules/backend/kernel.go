package backend

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/guard"
	"ip-masq/pkg/internal/rules/plan"
)

// Kernel is a node's netfilter, for one hold of the node lock. It remembers
// what it has read until it changes that, or until Refresh.
type Kernel interface {
	Table(RuleSet) Table
	// IPTables returns the variant behind the node's iptables command.
	IPTables() (Name, error)
	Others() Others
	Paths() Paths
	Guard(dataDir string) guard.Kernel
	DNS(dataDir string) DNS
	// Survey is for doctor, and changes nothing.
	Survey() (Survey, error)
	// Together runs independent changes, in one transaction where it can.
	Together(changes ...func())
	// ForgetFlows deletes conntrack entries in the background, since walking the
	// table takes about as long as all the rest of a DEL.
	ForgetFlows(match func(conntrack.Flow) bool)
	// ForgetAddresses is ForgetFlows for all flows from or to some addresses.
	ForgetAddresses([]netip.Addr)
	// AwaitFlows returns when they are gone.
	AwaitFlows()
	Refresh()
	// Close may wait for the kernel, so release the lock first.
	Close()
}

// Access is what a Kernel is opened with.
type Access struct {
	// Probes is read, and gains what is found out.
	Probes *Probes
	// Lock is inherited by each child that changes rules.
	Lock []*os.File
	// ReadOnly forbids the probes that would leave a trace.
	ReadOnly bool
	// Warn is told of what fails in the background.
	Warn func(message string, err error)
}

// Table is our rules in one rule set.
type Table interface {
	Writer
	// Probe returns what the rule set cannot do, asking once for each boot. In a
	// read-only Kernel it may have to answer ErrNotProbed.
	Probe() (Missing, error)
	// MissingModule names the kernel module that a feature needs and that cannot be
	// loaded, or gives "". It leaves no trace, and a lack is never remembered.
	MissingModule(plan.Feature) (string, error)
	// Present reports, with no child process, whether anything of ours may be here.
	Present() (bool, error)
	// LooksFlushed checks a stamp as cheaply as it can, and is false in doubt. The
	// caller keeps seen from one call to the next.
	LooksFlushed(s Stamp, seen *Sighting) bool
}

// Sighting is how a legacy table looked when it last held a stamp. Only a child
// process can check one there, so that waits until the table's size changes.
type Sighting struct {
	Entries, Bytes uint32
	At             time.Time
}

// Writer is the part of a Table that renders rules.
type Writer interface {
	// Add is the fast path: it checks the stamp and adds a new attachment, with
	// the shared rules that it is the first to need, without listing the others.
	// With a nil entry it only checks. After ErrReadFirst the entry may or may
	// not be there.
	Add(e *Entry, s Stamp) (Stamp, error)
	// Remove is the fast path for an attachment that has just these addresses, and
	// is not the last user of anything. After ErrReadFirst it may or may not be gone.
	Remove(key names.Key, addrs []netip.Addr, s Stamp) (Stamp, error)
	// Read returns all that is ours.
	Read() (View, error)
}

var (
	// ErrReadFirst is the answer of Add and Remove when the fast path is closed.
	ErrReadFirst = errors.New("the rules must be read first")
	// ErrRefused marks a change that did not fit the rules as they then were.
	ErrRefused = errors.New("the change was refused")
	// ErrBusy means that another program kept the xtables lock.
	ErrBusy = errors.New("another program holds the xtables lock")
	// ErrNoProgram means that the node lacks the iptables that is needed.
	ErrNoProgram = errors.New("no usable iptables")
	// ErrNoNAT means that a rule set cannot masquerade at all.
	ErrNoNAT = errors.New("NAT is not available")
	// ErrNotProbed means that the answer would take a change.
	ErrNotProbed = errors.New("not probed yet")
)

// Stalled reports whether err took a whole time-out to come.
func Stalled(err error) bool {
	return errors.Is(err, ErrBusy) || errors.Is(err, context.DeadlineExceeded)
}

// Probes is what is known of the back ends for one boot.
type Probes struct {
	// NFTables is nil until probed, and then "" or why it cannot be used.
	NFTables *string `json:"nftables,omitempty"`
	// NFTFeatures holds those that nftables was found to have.
	NFTFeatures []plan.Feature `json:"nftFeatures,omitempty"`
	Programs    []Program      `json:"programs,omitempty"`
	// Steering and Tunnels are set once the kernel was found to have what Paths needs.
	Steering bool `json:"steering,omitempty"`
	Tunnels  bool `json:"tunnels,omitempty"`
	// Queueing is set once the kernel was found to have a way.
	Queueing Queueing `json:"queueing,omitempty"`
	// FlowFilters is nil until proven.
	FlowFilters *conntrack.Filters `json:"flowFilters,omitempty"`
}

// Program is what asking an iptables binary found out. It is remembered for as
// long as the path leads to the same file.
type Program struct {
	Path     string      `json:"path"`
	Identity string      `json:"identity"`
	Family   plan.Family `json:"family"`
	Backend  Name        `json:"backend"`
	Version  string      `json:"version"`
	// RestoreLocks is set if restore takes the xtables lock and can wait for it.
	RestoreLocks bool `json:"restoreLocks"`
	// Missing is nil until a probe has found NAT to work. Its JSON name changes
	// with what the probe asks, so that an earlier release's answer is not taken for ours.
	Missing *Missing `json:"missing,omitempty"`
}
