package ruleset

import (
	"errors"
	"fmt"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/core/desired"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/policy"
)

func cannot(what string, why error, remedy string) error {
	return refusal.Cannot(what, why.Error(), remedy)
}

// Choose turns the backend setting into a back end, and says why.
func (rs *Rules) Choose(settings *config.Settings) (name backend.Name, reason string, err error) {
	const asked = "it is the backend setting"
	switch settings.Backend {
	case "iptables":
		name, err = rs.Kernel.IPTables()
		return name, asked, err
	case string(backend.IPTablesNFT), string(backend.IPTablesLegacy):
		return backend.Name(settings.Backend), asked, nil
	}
	_, err = rs.Kernel.Table(backend.RuleSet{Backend: backend.NFTables}).Probe()
	unsupported, auto := errors.Is(err, backend.ErrNoNAT), settings.Backend == "auto"
	switch {
	case unsupported && auto:
		reason = "auto: " + err.Error()
		name, err = rs.Kernel.IPTables()
		return name, reason, err
	case unsupported:
		return "", "", cannot(`backend "nftables"`, err, `set "backend": "auto"`)
	case auto && err == nil:
		return rs.chooseByModules(settings.Base)
	}
	return backend.NFTables, asked, err
}

// chooseByModules takes nftables, unless it lacks a module for the network's policy.
func (rs *Rules) chooseByModules(p policy.Policy) (name backend.Name, reason string, err error) {
	// A workload or a request may masquerade where the network does not.
	p.Masquerade = true
	native, err := rs.findLack(backend.RuleSet{Backend: backend.NFTables}, &p)
	if err != nil || native == nil {
		return backend.NFTables, "auto: an inet NAT chain works", err
	}
	name, err = rs.Kernel.IPTables()
	if err != nil {
		// CheckFeatures names the module, if the container does need it.
		return backend.NFTables, "auto: there is no iptables", nil
	}
	other, err := rs.findLack(backend.RuleSetOf(name, plan.IPv4), &p)
	if other != nil {
		return backend.NFTables, "auto: iptables lacks " + other.module, nil
	}
	return name, "auto: nftables lacks " + native.module, err
}

// lack is a kernel module that a policy needs, and that cannot be loaded.
type lack struct {
	feature plan.Feature
	module  string
}

func (rs *Rules) findLack(set backend.RuleSet, p *policy.Policy) (*lack, error) {
	for _, feature := range plan.Features(p) {
		module, err := rs.Kernel.Table(set).MissingModule(feature)
		if err != nil {
			return nil, err
		}
		if module != "" {
			return &lack{feature, module}, nil
		}
	}
	return nil, nil
}

func (rs *Rules) checkModules(set backend.RuleSet, p *policy.Policy) error {
	found, err := rs.findLack(set, p)
	if found == nil {
		return err
	}
	return cannot(found.feature.Setting(), fmt.Errorf("%s needs the kernel module %s for it", set.Backend, found.module),
		"install and load "+found.module+", or do without that setting, or choose another backend")
}

// CheckFeatures notes in the record what its rules must do without, or refuses.
func (rs *Rules) CheckFeatures(r *records.Record, settings *config.Settings, p *policy.Policy) error {
	for _, f := range desired.Families(r, p) {
		missing, err := rs.missing(backend.RuleSetOf(r.Backend, f), settings, p)
		if err != nil {
			return err
		}
		*r.Missing(f) = missing
	}
	return nil
}

// CanAdd returns an error if no container with these settings could be served.
func (rs *Rules) CanAdd(settings *config.Settings) error {
	name, _, err := rs.Choose(settings)
	if err == nil {
		_, err = rs.missing(backend.RuleSetOf(name, plan.IPv4), settings, &settings.Base)
	}
	return err
}

func (rs *Rules) missing(set backend.RuleSet, settings *config.Settings, p *policy.Policy) (backend.Missing, error) {
	if err := config.CheckSize(p); err != nil {
		return backend.Missing{}, err
	}
	if set.Backend != backend.NFTables && len(desired.Diverting(p)) > 0 {
		return backend.Missing{}, cannot("an snat entry with a gateway or an interface", fmt.Errorf("it needs the nftables back end, not %s", set.Backend),
			`set "backend": "nftables" on Linux 5.16 or later, and restart running containers; or take the entry out of this node's policy`)
	}
	missing, err := rs.Kernel.Table(set).Probe()
	switch {
	case errors.Is(err, backend.ErrNotProbed):
	case set.Family == plan.IPv6 && (errors.Is(err, backend.ErrNoNAT) || errors.Is(err, backend.ErrNoProgram)):
		return missing, cannot("the container's IPv6 address", err, `load ip6table_nat and install ip6tables, or set "enableIPv6": false`)
	case errors.Is(err, backend.ErrNoNAT):
		return missing, cannot("backend "+string(set.Backend), err, "load iptable_nat, xt_MASQUERADE, xt_conntrack and xt_mark, or choose another backend")
	case err != nil:
		return missing, err
	case missing.Comments && settings.Comments == "on":
		return missing, cannot(`comments "on"`, errors.New("the kernel has no xt_comment"), `set "comments": "auto"`)
	case missing.Random && p.RandomFully == policy.RandomOn:
		return missing, cannot("randomFully true", errors.New("--random-fully needs iptables 1.6.2"), "leave randomFully out")
	case missing.Drop && p.DropInvalid && settings.NamesDropInvalid:
		return missing, cannot("dropInvalid true", errors.New("iptables has no mangle table"), "load iptable_mangle and ip6table_mangle, or leave dropInvalid out")
	}
	if set.Backend == backend.IPTablesNFT {
		if native, err := rs.Kernel.Table(backend.RuleSet{Backend: backend.NFTables}).Probe(); err == nil {
			missing.Native, missing.IPsec = true, native.IPsec
		}
	}
	missing.Comments = missing.Comments || settings.Comments == "off" && set.Backend.CommentsOptional()
	return missing, rs.checkModules(set, p)
}

// HasComments reports whether the node's own iptables can tag rules.
func (rs *Rules) HasComments() (bool, error) {
	name, err := rs.Kernel.IPTables()
	if err != nil {
		return false, err
	}
	missing, err := rs.Kernel.Table(backend.RuleSetOf(name, plan.IPv4)).Probe()
	return !missing.Comments, err
}
