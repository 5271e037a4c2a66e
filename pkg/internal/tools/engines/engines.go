// Package engines turns what podman 5 or Docker says of a container into a plain attachment.
package engines

import (
	"errors"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/nodelock"
)

// Attachment is one interface of an engine's container.
type Attachment struct {
	Engine names.Engine
	// Network is the engine's own name for it.
	Network, ContainerID, IfName string
	Interface                    cniresult.Interface

	Name, ComposeProject, ComposeService string
	// Labels and NetworkLabels may hold requests. Their other keys are passed over.
	Labels, NetworkLabels map[string]string
	// AwaitsLink is node.Request's.
	AwaitsLink bool
	// RepliesDropped is config.Container's.
	RepliesDropped bool
}

// Names returns the three names under which it is recorded.
func (a Attachment) Names() names.Attachment {
	return names.Attachment{Network: a.Engine.Network(a.Network), ContainerID: a.ContainerID, IfName: a.IfName}
}

// Request returns the attachment's ADD. If the labels are malformed, that has no request, and comes with an error.
func (a Attachment) Request() (node.Request, error) {
	c := config.Container{Given: config.Given{Network: a.Network, Name: a.Name, ComposeProject: a.ComposeProject, ComposeService: a.ComposeService}}
	c.RepliesDropped = a.RepliesDropped
	if a.Engine == names.Podman {
		// As podman 4 sent it, so that its policies carry over.
		c.Args = map[string]string{"K8S_POD_NAME": a.Name}
	}
	var err error
	c.Request, err = config.RequestOfLabels(a.Labels, a.NetworkLabels)
	return node.Request{Attachment: a.Names(), Interface: a.Interface, Entry: config.EngineEntry(), Container: c, AwaitsLink: a.AwaitsLink}, err
}

// Add gives a container that is starting its rules.
func Add(n *node.Node, a Attachment) error {
	req, err := a.Request()
	if err != nil {
		return err
	}
	return add(n, req)
}

// Adopt gives its rules to a container that is running already, unless it has them.
// One whose request is refused gets the policy without it, and refused says why.
func Adopt(n *node.Node, a Attachment) (refused, err error) {
	req, refused := a.Request()
	req.Adopt = true
	err = add(n, req)
	if !config.IsRefusedRequest(err) {
		return refused, err
	}
	req.Container.Request = config.Request{}
	return err, add(n, req)
}

func add(n *node.Node, req node.Request) error {
	err := n.Add(req)
	_, isBadPolicy := errors.AsType[*config.Error](err)
	if !isBadPolicy || config.IsRefusedRequest(err) || !inheritLastGood(n, req.Network) {
		return err
	}
	return n.Add(req)
}

// inheritLastGood gives a new network the last good policy of another of the engine's,
// which all have the same. A bad edit would otherwise stop its containers.
func inheritLastGood(n *node.Node, network string) bool {
	host := n.Host()
	if _, err := host.Revisions.LastGood(network); err == nil {
		return false
	}
	engine, _ := names.SplitNetwork(network)
	sibling := engine.DefaultNetwork()
	all, _, _ := host.Records.All() // with none that can be read, the default network's will do
	for _, r := range slices.Backward(all) {
		if engine.Owns(r.Network) {
			sibling = r.Network
			break
		}
	}
	lock, err := nodelock.Take(host.Records.Dir, "ADD "+network)
	if err != nil {
		return false
	}
	defer lock.Release()
	good, err := host.Revisions.LastGood(sibling)
	return err == nil && host.Revisions.MarkGood(network, good) == nil
}
