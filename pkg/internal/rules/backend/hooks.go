package backend

import "ip-masq/pkg/internal/rules/plan"

// Hooks returns the hooks that the entry's programs use.
func (e *Entry) Hooks() plan.HookSet {
	var hooks plan.HookSet
	for _, a := range e.Addresses {
		for h := range plan.Hooks {
			if a.Program[h] != nil {
				hooks = hooks.With(h)
			}
		}
	}
	return hooks
}

// Hooks returns the hooks that the latest change left in the kernel.
func (s Stamp) Hooks() plan.HookSet {
	if s.Drops {
		return s.OtherHooks.With(plan.Invalid)
	}
	return s.OtherHooks
}

// AddHook notes that a hook is in the kernel.
func (s *Stamp) AddHook(h plan.Hook) {
	if h == plan.Invalid {
		// Stored stamps have always had a field for this one.
		s.Drops = true
		return
	}
	s.OtherHooks = s.OtherHooks.With(h)
}
