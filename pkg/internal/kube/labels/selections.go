package labels

import (
	"context"
	"errors"
	"maps"
	"slices"

	"ip-masq/pkg/internal/kube/mirror"
	"ip-masq/pkg/internal/store/facts"
)

// selection is the watch for one gateway's nodeSelector.
type selection struct {
	*mirror.Mirror[facts.SelectedNode]
	stop context.CancelFunc
}

// followSelectors watches for just those that the node has asked for.
func (f *follower) followSelectors(ctx context.Context) error {
	wanted, err := f.store.SelectorsWanted()
	if err != nil {
		return err
	}
	for selector, s := range f.selections {
		if !slices.Contains(wanted, selector) {
			s.stop()
			delete(f.selections, selector)
		}
	}
	for _, selector := range wanted {
		if _, watched := f.selections[selector]; !watched {
			f.Log.Info("watching a gateway's Nodes", "selector", selector)
			ctx, stop := context.WithCancel(ctx)
			f.selections[selector] = selection{start(ctx, f, selectedNodes(f.client, selector)), stop}
		}
	}
	return nil
}

func (f *follower) writeSelections() error {
	// Unwatched, the others would go stale.
	errs := []error{f.writer.KeepSelections(slices.Collect(maps.Keys(f.selections)))}
	for selector, s := range f.selections {
		errs = append(errs, s.Flush(func(nodes []facts.SelectedNode) error { return f.writer.SetSelection(selector, nodes) }))
	}
	return errors.Join(errs...)
}
