package netfilter

import (
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/dnshold"
)

func (k *kernel) DNS(dataDir string) backend.DNS { return dnshold.Open(&k.conn, dataDir) }
