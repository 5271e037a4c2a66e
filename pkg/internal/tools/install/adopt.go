package install

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/records"
)

// adoptRunning gives the policy to each running container that has no record.
// One that fails does not stop the others.
func (in Installer) adoptRunning(n network) error {
	strangers, err := in.findStrangers(n)
	if err != nil && in.DryRun {
		in.Report.Warn("Cannot tell which containers would be adopted: " + err.Error())
		return nil
	}
	if err != nil || len(strangers) == 0 {
		return err
	}
	if !n.masqueradesWithoutUs() && !tracksFlows() {
		in.Report.Warn("The kernel tracks no connection here, so it cannot tell open ones from new. Any that the policy masquerades will be reset.")
	}
	return in.change("Adopting "+countContainers(len(strangers)), "", func() error {
		var failures []error
		for _, c := range strangers {
			if err := in.adopt(n, c); err != nil {
				failures = append(failures, fmt.Errorf("adopting %s: %w", names.ShortID(c.ContainerID), err))
			}
		}
		return errors.Join(failures...)
	})
}

// tracksFlows is false on a node that has had no NAT or stateful rule so far.
func tracksFlows() bool {
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	return err == nil && strings.TrimSpace(string(count)) != "0"
}

func (in Installer) findStrangers(n network) ([]container, error) {
	cached, err := readCache(in.Layout.Results)
	if err != nil {
		return nil, err
	}
	leased, err := readLeases(n.conflist)
	if err != nil {
		return nil, err
	}
	known, err := n.node.Live()
	if err != nil {
		return nil, err
	}
	return stillRunning(slices.DeleteFunc(append(cached, leased...), func(c container) bool {
		return c.Network != n.name() || slices.ContainsFunc(known, func(r *records.Record) bool { return r.Attachment == c.Attachment })
	})), nil
}

func (in Installer) adopt(n network, c container) error {
	if c.startedWith == "" {
		in.Report.Warn(fmt.Sprintf("%s is known only by its lease, so workloads and requests will not apply until it restarts.", names.ShortID(c.ContainerID)))
	}
	call, err := n.call(c.capabilityArgs)
	if err != nil {
		return err
	}
	request := node.Request{
		Network: c.Network, ContainerID: c.ContainerID, IfName: c.IfName,
		Result: c.result, Entry: call.Entry, LeaseDir: hostLocalOf(n.conflist).dir, Adopt: true,
	}
	if request.Container, err = call.Container(c.cniArgs); err == nil {
		err = n.node.Add(request)
	}
	if !isBadRequest(err) {
		return err
	}
	// An ADD would fail, but this container runs already and needs its way out.
	in.Report.Warn(fmt.Sprintf("%s gets the policy without its own request: %v", names.ShortID(c.ContainerID), err))
	request.Container = namesOnly(c.cniArgs)
	return n.node.Add(request)
}

func isBadRequest(err error) bool {
	var fault *config.Error
	return errors.As(err, &fault) && fault.File == config.RequestOrigin
}

// namesOnly returns what is left of a container once each request is dropped.
func namesOnly(cniArgs string) config.Container {
	names := config.Container{Args: map[string]string{}}
	for pair := range strings.SplitSeq(cniArgs, ";") {
		if one, err := (config.Call{}).Container(pair); err == nil {
			maps.Copy(names.Args, one.Args)
		}
	}
	return names
}
