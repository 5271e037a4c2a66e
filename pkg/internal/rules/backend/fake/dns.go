package fake

import "ip-masq/pkg/internal/rules/backend"

// DNS implements backend.Kernel, for a kernel that cannot queue: anything else that is asked of it panics.
func (k *Kernel) DNS(string) backend.DNS { return noDNS{} }

type noDNS struct{ backend.DNS }

func (noDNS) Queueing() (backend.Queueing, error) { return "", nil }

func (noDNS) Present() (bool, error) { return false, nil }
