package xtables

import (
	"os"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// Tools hands out one Tool for each rule set, so that all readers share one save.
type Tools struct {
	Probes   *backend.Probes
	NodeLock []*os.File

	found map[backend.RuleSet]*Tool
}

// For returns the tool of a rule set.
func (ts *Tools) For(set backend.RuleSet) (*Tool, error) {
	if tool := ts.found[set]; tool != nil {
		return tool, nil
	}
	program, err := Find(ts.Probes, set.Backend, set.Family)
	if err != nil {
		return nil, err
	}
	if ts.found == nil {
		ts.found = map[backend.RuleSet]*Tool{}
	}
	ts.found[set] = &Tool{Program: program, NodeLock: ts.NodeLock}
	return ts.found[set], nil
}

// Own returns the tool behind the node's iptables or ip6tables command.
func (ts *Tools) Own(f plan.Family) (*Tool, error) {
	program, err := Find(ts.Probes, "", f)
	if err != nil {
		return nil, err
	}
	return ts.For(backend.RuleSetOf(program.Backend, f))
}

// Save returns the tables of a rule set.
func (ts *Tools) Save(set backend.RuleSet) (*Dump, error) {
	tool, err := ts.For(set)
	if err != nil {
		return nil, err
	}
	return tool.Save()
}

// Forget makes each tool read the kernel again.
func (ts *Tools) Forget() {
	for _, tool := range ts.found {
		tool.Forget()
	}
}
