// Package adopt finds the containers that run without our rules, and gives them the policy.
package adopt

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
)

// Network is a conflist that has our entry, and the node that keeps its records.
type Network struct {
	List conflist.List
	// Wrapper names the meta-plugin's network, if this is its default one.
	Wrapper string
	Node    *node.Node
	// Results is libcni's cache.
	Results string
	Warn    func(text string)
	// Served is AskServed's answer, by which Affected judges.
	Served bool
}

// Adopt gives each container the policy. One that fails does not stop the others.
func (n Network) Adopt(containers []Container) error {
	var failures []error
	for _, c := range containers {
		if err := n.adopt(c); err != nil {
			failures = append(failures, fmt.Errorf("adopting %s: %w", names.ShortID(c.ContainerID), err))
		}
	}
	return errors.Join(failures...)
}

func (n Network) adopt(c Container) error {
	if c.StartedWith == "" {
		n.Warn(fmt.Sprintf("%s is known only by its lease, so workloads and requests will not apply until it restarts.", names.ShortID(c.ContainerID)))
	}
	call, err := n.List.Call(c.capabilityArgs)
	if err != nil {
		return err
	}
	request := node.Request{
		Network: c.Network, ContainerID: c.ContainerID, IfName: c.IfName,
		Result: c.result, Entry: call.Entry, Leases: n.List.Network().Store, Adopt: true,
	}
	if request.Container, err = call.Container(c.cniArgs); err == nil {
		err = n.Node.Add(request)
	}
	if !isBadRequest(err) {
		return err
	}
	// An ADD would fail, but this container runs already and needs its way out.
	n.Warn(fmt.Sprintf("%s gets the policy without its own request: %v", names.ShortID(c.ContainerID), err))
	request.Container = namesOnly(c.cniArgs)
	return n.Node.Add(request)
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
