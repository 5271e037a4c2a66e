package paths

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/revisions"
)

// FindRole looks for gateways in policies that no ADD has read: those of conflists
// that have had no container, or with no network at all the default folder's. Each
// that has any is returned. With store, one that makes this node a gateway becomes a last good policy.
func (k *Keeper) FindRole(networks []string, conflists []conflist.Network, store bool) (found []*revisions.Revision, err error) {
	take := func(network string, rev *revisions.Revision) error {
		if len(rev.Settings.Egress.Gateways) > 0 {
			found = append(found, rev)
		}
		if !store || len(k.Serves(&rev.Settings.Egress)) == 0 {
			return nil
		}
		return k.Node.Revisions.MarkGood(network, rev)
	}
	joined := slices.DeleteFunc(slices.Clone(conflists), func(n conflist.Network) bool { return !n.HasEntry })
	if len(joined)+len(networks) == 0 {
		rev, err := k.Node.Revisions.Current(revisions.NodeNetwork, []byte("{}"), false)
		if err != nil {
			return nil, fmt.Errorf("cannot tell whether this node is a gateway: %w", err)
		}
		err = take(revisions.NodeNetwork, rev)
		return found, err
	}
	for _, n := range joined {
		if rev := k.unread(n, networks); rev != nil {
			err = errors.Join(err, take(n.Name, rev))
		}
	}
	if rev, lost := k.Node.Revisions.LastGood(revisions.NodeNetwork); store && lost == nil {
		if len(joined)+len(networks) > 1 || len(k.Serves(&rev.Settings.Egress)) == 0 {
			err = errors.Join(err, k.Node.Revisions.Forget(revisions.NodeNetwork))
		}
	}
	return found, err
}

// unread is nil for a network that is known, another dataDir's, or bad, of which its first ADD will tell.
func (k *Keeper) unread(n conflist.Network, known []string) *revisions.Revision {
	if slices.Contains(known, n.Name) {
		return nil
	}
	file, _ := conflist.Read(n.Path)
	for _, list := range file.Networks() {
		if call, err := list.Call(nil); err == nil && list.Name() == n.Name && filepath.Clean(call.DataDir) == filepath.Clean(k.Node.Records.Dir) {
			rev, _ := k.Node.Revisions.Current(n.Name, call.Entry, false)
			return rev
		}
	}
	return nil
}
