// Package fake is a backend.Kernel in memory, for testing what lies above the
// back ends without root. It keeps entries as they are given, and renders nothing.
package fake

import (
	"errors"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/rules/backend"
)

// Kernel outlives each hold of the lock, as a real one does. The zero value is an empty
// kernel that can do everything, with iptables-nft as its iptables.
type Kernel struct {
	// Claims is other plugins' rules, and Flows the conntrack table.
	Claims []backend.Claim
	Flows  []conntrack.Flow
	// AtCommit, unless nil, is called just before and just after each change to our rules.
	AtCommit func()

	tables   map[backend.RuleSet]*Table
	readOnly bool
}

var errReadOnly = errors.New("a change under a read-only hold")

// Open serves as inventory.Host's OpenKernel.
func (k *Kernel) Open(access backend.Access) backend.Kernel {
	k.readOnly = access.ReadOnly
	return k
}

// At is Table, for a test to look into or to damage.
func (k *Kernel) At(set backend.RuleSet) *Table {
	if k.tables == nil {
		k.tables = map[backend.RuleSet]*Table{}
	}
	if k.tables[set] == nil {
		k.tables[set] = &Table{kernel: k, set: set}
	}
	return k.tables[set]
}

// Table implements backend.Kernel.
func (k *Kernel) Table(set backend.RuleSet) backend.Table { return k.At(set) }

// IPTables implements backend.Kernel.
func (k *Kernel) IPTables() (backend.Name, error) { return backend.IPTablesNFT, nil }

// Others implements backend.Kernel.
func (k *Kernel) Others() backend.Others { return others{k} }

// Survey implements backend.Kernel.
func (k *Kernel) Survey() (backend.Survey, error) { return backend.Survey{}, errors.ErrUnsupported }

// Together implements backend.Kernel.
func (k *Kernel) Together(changes ...func()) {
	for _, change := range changes {
		change()
	}
}

// ForgetFlows implements backend.Kernel.
func (k *Kernel) ForgetFlows(match func(conntrack.Flow) bool) {
	k.Flows = slices.DeleteFunc(k.Flows, match)
}

// ForgetAddresses implements backend.Kernel.
func (k *Kernel) ForgetAddresses(addrs []netip.Addr) {
	k.ForgetFlows(func(f conntrack.Flow) bool { return slices.ContainsFunc(addrs, f.Involves) })
}

// AwaitFlows implements backend.Kernel.
func (k *Kernel) AwaitFlows() {}

// Refresh implements backend.Kernel.
func (k *Kernel) Refresh() {}

// Close implements backend.Kernel.
func (k *Kernel) Close() {}

type others struct{ kernel *Kernel }

func (o others) Read() (backend.Traces, []error) {
	return backend.Traces{Claims: slices.Clone(o.kernel.Claims)}, nil
}

func (o others) QuickRead(*backend.PortCache, string) ([]backend.Claim, error) {
	return slices.Clone(o.kernel.Claims), nil
}

func (others) RuleHandles() []backend.HandleRange { return nil }

func (others) NotReloaded([]backend.HandleRange) bool { return false }

func (others) Unparsed() []error { return nil }

func (o others) Remove(claims []backend.Claim) error {
	if o.kernel.readOnly {
		return errReadOnly
	}
	o.kernel.Claims = slices.DeleteFunc(o.kernel.Claims, func(c backend.Claim) bool { return slices.Contains(claims, c) })
	return nil
}

func (o others) RemoveForwards(claims []backend.Claim) error { return o.Remove(claims) }

func (others) CompletePorts(string, netip.Addr, []backend.HostPort) error { return nil }

func (o others) PutBack(claims []backend.Claim) error {
	o.kernel.Claims = append(o.kernel.Claims, claims...)
	return nil
}

func (others) Admits(netip.Addr) (bool, error) { return false, errors.ErrUnsupported }

func (others) Masquerade(names.Attachment, []netip.Prefix) error { return errors.ErrUnsupported }

// Paths implements backend.Kernel, for a node with no gateway: anything else that is asked of it panics.
func (k *Kernel) Paths() backend.Paths { return noPaths{} }

type noPaths struct{ backend.Paths }

func (noPaths) Present() (bool, error) { return false, nil }
