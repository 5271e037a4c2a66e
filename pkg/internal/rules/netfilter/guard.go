package netfilter

import "ip-masq/pkg/internal/rules/guard"

func (k *kernel) Guard(dataDir string) guard.Kernel { return guard.Open(&k.conn, dataDir) }
