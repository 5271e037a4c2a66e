package cli

import "ip-masq/pkg/internal/entry/docker"

func init() { registerEngine(new(docker.Engine)) }
