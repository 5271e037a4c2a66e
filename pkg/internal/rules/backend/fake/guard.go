package fake

import "ip-masq/pkg/internal/rules/guard"

// Guard implements backend.Kernel, for a node without nftables.
func (k *Kernel) Guard(string) guard.Kernel { return noGuard{} }

type noGuard struct{}

func (noGuard) Converge(d guard.Desired) (guard.Stamp, error) {
	if !d.IsOn() {
		return guard.Stamp{}, nil
	}
	return guard.Stamp{Lack: "nftables"}, nil
}

func (noGuard) Missing(guard.Desired, guard.Stamp) ([]string, error) { return nil, nil }

func (noGuard) Add(guard.Attachment, guard.Stamp) error { return guard.ErrConvergeFirst }

func (noGuard) Remove(guard.Attachment, guard.Stamp) error { return guard.ErrConvergeFirst }

func (noGuard) Holds(guard.Stamp) bool { return true }

func (noGuard) Present() (bool, error) { return false, nil }
