package xtables

import (
	"bytes"
	"fmt"
)

// Script is the part of a restore that changes one table. Chains are declared
// first and deleted last, in whatever order the methods were called.
type Script struct {
	required, declared, commands, deleted bytes.Buffer
}

// Require fails the script, unless that does nothing else, if a chain is not there at its start. It prints the chain.
func (s *Script) Require(chain string) { fmt.Fprintf(&s.required, "-S %s\n", chain) }

// Reset creates a chain, or empties it if it exists.
func (s *Script) Reset(chain string) { fmt.Fprintf(&s.declared, ":%s - [0:0]\n", chain) }

// Create makes a chain, and fails the script if it exists.
func (s *Script) Create(chain string) { fmt.Fprintf(&s.declared, "-N %s\n", chain) }

// Do adds a command such as -A, -I or -D.
func (s *Script) Do(command, chain string, rule Rule) {
	fmt.Fprintf(&s.commands, "%s %s %s\n", command, chain, rule)
}

// Delete removes a chain with its rules. Nothing else may jump to it by then.
func (s *Script) Delete(chain string) {
	s.Reset(chain)
	s.DeleteEmpty(chain)
}

// DeleteEmpty removes a chain, and fails the script unless it is empty and unused by then.
func (s *Script) DeleteEmpty(chain string) { fmt.Fprintf(&s.deleted, "-X %s\n", chain) }

// Empty reports whether the script does nothing.
func (s *Script) Empty() bool { return s.declared.Len()+s.commands.Len()+s.deleted.Len() == 0 }

// For returns the script as a section for the table; nothing if it is empty.
func (s *Script) For(table string) []byte {
	if s.Empty() {
		return nil
	}
	return fmt.Appendf(nil, "*%s\n%s%s%s%sCOMMIT\n", table, s.required.Bytes(), s.declared.Bytes(), s.commands.Bytes(), s.deleted.Bytes())
}
