package cli

import "ip-masq/pkg/internal/entry/podman"

func init() { registerEngine(podman.Engine{}) }
