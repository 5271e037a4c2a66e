// Package netfilter is the real backend.Kernel. It is the only package above
// the back ends that knows them by name.
package netfilter

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
)

type kernel struct {
	access backend.Access
	conn   nfnetlink.Conn
	tools  xtables.Tools
	views  map[backend.RuleSet]backend.View

	flows    sync.WaitGroup
	flowConn nfnetlink.Conn
}

// Open touches nothing.
func Open(access backend.Access) backend.Kernel {
	return &kernel{
		access: access, tools: xtables.Tools{Probes: access.Probes, NodeLock: access.Lock},
		views: map[backend.RuleSet]backend.View{},
	}
}

func (k *kernel) Table(set backend.RuleSet) backend.Table {
	if set.Backend == backend.NFTables {
		return table{k, set, nativeTable{k}}
	}
	return table{k, set, xTable{k, set}}
}

func (k *kernel) IPTables() (backend.Name, error) {
	tool, err := k.tools.Own(plan.IPv4)
	if err != nil {
		return "", err
	}
	return tool.Backend, nil
}

func (k *kernel) Refresh() {
	clear(k.views)
	k.tools.Forget()
}

func (k *kernel) Together(changes ...func()) { k.conn.Together(changes...) }

func (k *kernel) ForgetFlows(match func(conntrack.Flow) bool) {
	k.forget(func() error {
		_, err := conntrack.Delete(&k.flowConn, match)
		return err
	})
}

func (k *kernel) ForgetAddresses(addrs []netip.Addr) {
	probes := k.access.Probes
	if probes.FlowFilters == nil {
		// A caller that may make no namespace leaves the proof to another.
		if proven, err := conntrack.ProveFilters(); !errors.Is(err, os.ErrPermission) {
			probes.FlowFilters = &proven
		}
	}
	filters := *cmp.Or(probes.FlowFilters, &conntrack.Filters{})
	k.forget(func() error { return conntrack.Forget(&k.flowConn, addrs, filters) })
}

func (k *kernel) forget(deleteFlows func() error) {
	k.flows.Wait()
	k.flows.Go(func() {
		// doctor reports a kernel that cannot delete them at all.
		if err := deleteFlows(); err != nil && !errors.Is(err, conntrack.ErrUnsupported) {
			k.access.Warn("flows are left to time out", err)
		}
	})
}

func (k *kernel) AwaitFlows() { k.flows.Wait() }

func (k *kernel) Close() {
	k.conn.Close()
	k.flows.Wait()
	k.flowConn.Close()
}

type others struct {
	*foreign.Plugins
	kernel *kernel
}

func (k *kernel) Others() backend.Others {
	return others{&foreign.Plugins{Conn: &k.conn, Tools: &k.tools, MayHaveChains: k.mayHavePluginChains}, k}
}

// mayHavePluginChains spares a save, which a table of native rules would fail.
func (k *kernel) mayHavePluginChains(set backend.RuleSet) (bool, error) {
	loaded, err := k.hasNAT(set)
	if !loaded || set.Backend == backend.IPTablesLegacy {
		return loaded, err
	}
	chains, err := iptables.InNFTables(set.Family, "nat").Chains(&k.conn)
	return slices.ContainsFunc(chains, foreign.IsChain), err
}

func (o others) Unparsed() (errs []error) {
	for _, f := range plan.Families() {
		set := backend.RuleSetOf(backend.IPTablesNFT, f)
		loaded, _ := o.kernel.hasNAT(set)
		if needed, _ := o.kernel.mayHavePluginChains(set); !loaded || needed {
			continue
		}
		if _, err := o.kernel.tools.Save(set); err != nil && !errors.Is(err, backend.ErrNoProgram) {
			errs = append(errs, fmt.Errorf("the nat table of %s has no chain of bridge's or portmap's, and cannot be read: %w", set, err))
		}
	}
	return errs
}

// hasNAT reports, with no child process, whether an iptables variant has its nat table.
func (k *kernel) hasNAT(set backend.RuleSet) (bool, error) {
	if set.Backend == backend.IPTablesLegacy {
		return xtables.LegacyHasNAT(set.Family), nil
	}
	return iptables.InNFTables(set.Family, "nat").Exists(&k.conn)
}

func (o others) Masquerade(a names.Attachment, addresses []netip.Prefix) error {
	defer o.kernel.Refresh()
	tool, err := o.kernel.tools.Own(plan.IPv4)
	if err != nil {
		return err
	}
	missing, err := o.kernel.Table(tool.RuleSet()).Probe()
	if err != nil {
		return err
	}
	return foreign.Masquerade(a, addresses, !missing.Comments)
}
