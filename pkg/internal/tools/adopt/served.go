package adopt

import (
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/input/config"
)

// AskServed finds out which case of masquerade: auto holds. The test packet may come from one of the containers.
func (n Network) AskServed(containers []Container, settings *config.Settings, dryRun bool) (served.Status, error) {
	question := node.ServedQuestion{Network: n.List.Name(), Main: n.List.Main().Type(), Settings: settings, DryRun: dryRun}
	for _, c := range containers {
		if link, err := cniresult.Read(c.result, c.IfName); err == nil {
			question.Running = append(question.Running, node.Request{Attachment: c.Attachment, Interface: link})
		}
	}
	return n.Node.AskServed(question)
}
