// Package adopt finds the containers that run without our rules, and gives them the policy.
package adopt

import (
	"cmp"
	"errors"
	"fmt"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/pods"
	"ip-masq/pkg/internal/input/cnicache"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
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
	call, err := n.List.Call(c.capabilityArgs)
	if err != nil {
		return err
	}
	link, err := cniresult.Read(c.result, c.IfName)
	if err != nil {
		return err
	}
	request := node.Request{Attachment: c.Attachment, Interface: link, Entry: call.Entry, Leases: n.List.Network().Store, Adopt: true}
	if c.StartedWith == "" {
		n.Warn(fmt.Sprintf("%s is known only by its lease, so workloads and requests will not apply until it restarts, or a sync finds it in libcni's cache.", names.ShortID(c.ContainerID)))
		noted := c.Attachment
		noted.Network = cmp.Or(n.Wrapper, c.Network)
		request.Unnamed = &records.Unnamed{Note: cnicache.Path(n.Results, noted), Entry: n.List.RawEntry()}
		if n.Wrapper != "" {
			// Multus does not pass on a pod's annotations.
			request.Unnamed.Entry = call.Entry
		}
	}
	request.Container, err = c.described(call)
	if err == nil {
		err = n.Node.Add(request)
	}
	if !config.IsRefusedRequest(err) {
		return err
	}
	// An ADD would fail, but this container runs already and needs its way out.
	n.Warn(fmt.Sprintf("%s gets the policy without its own request: %v", names.ShortID(c.ContainerID), err))
	request.Container = c.namesOnly()
	return n.Node.Add(request)
}

// described returns c as its ADD would have, had our entry been there.
func (c Container) described(call config.Call) (config.Container, error) {
	call.Name = c.Network
	return call.Container(c.cniArgs)
}

func (c Container) namesOnly() config.Container {
	container := pods.NamesOnly(c.cniArgs)
	container.Given.Network = c.Network
	return container
}
