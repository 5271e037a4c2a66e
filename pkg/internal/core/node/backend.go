package node

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/nftables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

// cannot is the error for a setting that this node is unable to honour.
func cannot(what string, why error, remedy string) error {
	return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("%s cannot work on this node: %v", what, why), remedy)
}

// nftablesFault returns why nftables cannot be used, or "" if it can.
func (t *turn) nftablesFault() (string, error) {
	if t.state.NFTables == nil {
		fault := ""
		if err := nftables.Probe(&t.conn); errors.Is(err, nftables.ErrUnsupported) {
			fault = err.Error()
		} else if err != nil {
			return "", fmt.Errorf("probing nftables, which needs CAP_NET_ADMIN: %w", err)
		}
		t.state.NFTables = &fault
	}
	return *t.state.NFTables, nil
}

// chooseBackend turns the setting into a back end, and says why.
func (t *turn) chooseBackend(setting string) (name backend.Name, reason string, err error) {
	reason = "it is the backend setting"
	if setting == "auto" || setting == string(backend.NFTables) {
		fault, err := t.nftablesFault()
		switch {
		case err != nil:
			return "", "", err
		case fault == "" && setting == "auto":
			return backend.NFTables, "auto: an inet NAT chain works", nil
		case fault == "":
			return backend.NFTables, reason, nil
		case setting != "auto":
			return "", "", cannot(`backend "nftables"`, errors.New(fault), `set "backend": "auto"`)
		}
		setting, reason = "iptables", "auto: "+fault
	}
	wanted := backend.Name(setting)
	if setting == "iptables" {
		wanted = ""
	}
	program, err := t.state.Programs.Find(wanted, plan.IPv4)
	return program.Backend, reason, err
}

// lacks returns what a place cannot do, probing it once for each boot.
func (t *turn) lacks(place backend.RuleSet) (backend.Missing, error) {
	if place.Backend == backend.NFTables {
		return backend.Missing{}, nil
	}
	tool, err := t.tool(place)
	if err != nil {
		return backend.Missing{}, err
	}
	if tool.Missing == nil {
		if t.readOnly {
			return backend.Missing{}, nil
		}
		lacks, err := iptables.Probe(tool)
		t.forget(place)
		if err != nil {
			return lacks, err
		}
		tool.Missing = &lacks
		t.state.Programs.Remember(tool.Program)
	}
	return *tool.Missing, nil
}

// families returns the families in which a record needs rules.
func families(r *records.Record, p *policy.Policy) []plan.Family {
	var needed []plan.Family
	for _, addr := range r.Owned() {
		if f := plan.FamilyOf(addr); (f == plan.IPv4 || p.EnableIPv6) && !slices.Contains(needed, f) {
			needed = append(needed, f)
		}
	}
	return needed
}

// fit notes in the record what its rules must do without, or refuses.
func (t *turn) fit(r *records.Record, settings *config.Settings, p *policy.Policy) error {
	for _, f := range families(r, p) {
		lacks, err := t.usable(backend.RuleSetOf(r.Backend, f), settings, p)
		if err != nil {
			return err
		}
		*r.Missing(f) = lacks
	}
	return nil
}

func (t *turn) usable(place backend.RuleSet, settings *config.Settings, p *policy.Policy) (backend.Missing, error) {
	lacks, err := t.lacks(place)
	switch {
	case place.Family == plan.IPv6 && (errors.Is(err, iptables.ErrNoNAT) || errors.Is(err, xtables.ErrNoProgram)):
		return lacks, cannot("the container's IPv6 address", err, `load ip6table_nat and install ip6tables, or set "enableIPv6": false`)
	case errors.Is(err, iptables.ErrNoNAT):
		return lacks, cannot("backend "+string(place.Backend), err, "load iptable_nat, xt_MASQUERADE, xt_conntrack and xt_mark, or choose another backend")
	case err != nil:
		return lacks, err
	case lacks.Comments && settings.Comments == "on":
		return lacks, cannot(`comments "on"`, errors.New("the kernel has no xt_comment"), `set "comments": "auto"`)
	case lacks.Random && p.RandomFully == policy.RandomOn:
		return lacks, cannot("randomFully true", errors.New("--random-fully needs iptables 1.6.2"), "leave randomFully out")
	}
	lacks.Comments = lacks.Comments || settings.Comments == "off" && place.Backend != backend.NFTables
	return lacks, nil
}

// Status returns an error only if no ADD with this conflist entry could work.
// It waits for no lock and writes no file.
func (n *Node) Status(network string, entry []byte, wrapped bool) error {
	rev, err := n.revisions.Resolve(network, entry, wrapped)
	if err != nil {
		return err
	}
	if err := writable(n.store.Dir); err != nil {
		return err
	}
	t, err := n.peek()
	if err != nil {
		return err
	}
	defer t.end()
	return t.canAdd(rev.Settings)
}

func (t *turn) canAdd(settings *config.Settings) error {
	name, _, err := t.chooseBackend(settings.Backend)
	if err == nil {
		_, err = t.usable(backend.RuleSetOf(name, plan.IPv4), settings, &settings.Base)
	}
	return err
}

func writable(dir string) error {
	err := unix.Access(dir+"/.", unix.W_OK)
	if errors.Is(err, os.ErrNotExist) && filepath.Dir(dir) != dir {
		return writable(filepath.Dir(dir))
	}
	if err != nil {
		return &os.PathError{Op: "writing to", Path: dir, Err: err}
	}
	return nil
}

// HasComments reports whether the node's own iptables can tag rules.
func (n *Node) HasComments() (bool, error) {
	for _, begin := range []func() (*turn, error){n.peek, func() (*turn, error) { return n.begin("probe") }} {
		t, err := begin()
		if err != nil {
			return false, err
		}
		lacks, known, err := t.ownIPTablesLacks()
		t.end()
		if known || err != nil {
			return !lacks.Comments, err
		}
	}
	return true, nil
}

func (t *turn) ownIPTablesLacks() (lacks backend.Missing, known bool, err error) {
	program, err := t.state.Programs.Find("", plan.IPv4)
	if err != nil {
		return lacks, false, err
	}
	lacks, err = t.lacks(backend.RuleSetOf(program.Backend, plan.IPv4))
	return lacks, program.Missing != nil || !t.readOnly, err
}
