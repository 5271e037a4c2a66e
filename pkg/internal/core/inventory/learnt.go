package inventory

// PauseLearning keeps the watcher from changing the learnt sets until resume is called. Its
// commits would also cut into our listings. On a node with no hosts it does nothing.
func (inv *Inventory) PauseLearning() (resume func()) {
	if inv.State.DNS.Content == "" {
		return func() {}
	}
	return inv.Revisions.Learnt.Pause()
}
