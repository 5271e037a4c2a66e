package nft

// Gist is the name by which rules/foreign knows a Summary.
type Gist = Summary

// Gist is Summary.
func (r Rule) Gist() Gist { return r.Summary() }
