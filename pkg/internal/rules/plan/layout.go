package plan

// Layout is a generation of the compiler's output. A record names the one that
// its rules have. Only the current one can be compiled, so CHECK and sync give a
// container that an earlier release started new rules before they compare any.
type Layout uint8

// CurrentLayout must rise whenever the same policy comes to give other rules.
const CurrentLayout Layout = 2
