package install

import (
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
)

// checkWatcher warns of hosts that nothing would learn.
func (in Installer) checkWatcher(n *node.Node, settings *config.Settings) {
	if !in.Watched && len(settings.Hosts()) > 0 && n.Host().Watcher() == backend.NoWatcher {
		in.Report.Warn("The policy has hosts, and containers cannot look those names up until ip-masq sync --watch runs. The package's ip-masq.service runs it.")
	}
}
