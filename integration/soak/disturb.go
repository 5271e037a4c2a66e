package main

import (
	"errors"
	"fmt"
	"time"

	"ip-masq/integration/lab"
)

// flush removes all rules under the other workers' feet, and now and then has a sync
// die while it repairs them.
func (wk *worker) flush(s *slot) error {
	wk.flushing.Lock()
	defer wk.flushing.Unlock()
	wk.flushes.Add(1)
	return wk.disturb("flush", s, func() error {
		if err := wk.node.Flush(wk.backend); err != nil || wk.random.IntN(2) == 0 {
			return err
		}
		return wk.sync(true)
	})
}

// restore loads rules that are at least one ADD old, in the middle of another ADD.
func (wk *worker) restore(s *slot) error {
	wk.flushing.Lock()
	defer wk.flushing.Unlock()
	load, err := wk.node.SaveRules(wk.backend)
	if err != nil {
		return err
	}
	if err := wk.add(s, false); err != nil {
		return err
	}
	wk.restores.Add(1)
	wk.restoresBegun.Add(1)
	defer wk.restoresOver.Add(1)
	// The tools take longer to start than the plugin, so it is the ADD that waits.
	delay := time.Duration(wk.random.Int64N(int64(time.Millisecond) << wk.random.IntN(7)))
	return wk.disturb("restore", s, func() error {
		loaded := make(chan error)
		go func() { loaded <- loadPatiently(load) }()
		time.Sleep(delay)
		return errors.Join(wk.add(s, false), <-loaded)
	})
}

// loadPatiently tries again: a table that it deletes may have gone since it was listed.
func loadPatiently(load func() error) (err error) {
	for range 5 {
		if err = load(); err == nil {
			break
		}
	}
	return err
}

// disturb does harm to the rules. The next ADD, which it makes itself, must bring
// every container's back, portmap's too.
func (wk *worker) disturb(name string, s *slot, harm func() error) error {
	wk.note("%s", name)
	wk.flushesBegun.Add(1)
	defer wk.flushesOver.Add(1)
	if err := harm(); err != nil {
		return err
	}
	wk.operations.Add(1)
	if err := wk.add(s, false); err != nil || s.policy != nil {
		return err
	}
	return fmt.Errorf("the first ADD after a %s failed", name)
}

// sync moves every container to a policy that differs only where nobody connects.
func (wk *worker) sync(kill bool) error {
	wk.editing.Lock()
	edit := fmt.Sprintf("nonMasqueradeCIDRs: [198.18.%d.0/24]", wk.syncs.Add(1)%256)
	err := wk.node.WriteFile(lab.PolicyDir+"/edited.yaml", edit)
	wk.editing.Unlock()
	if err != nil {
		return err
	}
	_, err = wk.run("sync", "of the node", lab.Command{Args: []string{wk.node.Binary, "sync"}}, kill)
	return err
}
