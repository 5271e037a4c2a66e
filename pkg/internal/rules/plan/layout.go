package plan

// Layout is a generation of the compiler's output. A record names the one that
// its rules have, so that after an upgrade CHECK and repair expect the rules
// that are in the kernel. Only sync moves a running container to a newer one.
type Layout uint8

const (
	// FirstLayout is that of records that name none.
	FirstLayout Layout = iota
	// SecondLayout gives a marked flow that no other rule takes its policy's
	// verdict. The first left it untranslated. It also has one way into the snat
	// rules, where the first had one for each of masqueradeInterfaces.
	SecondLayout

	// CurrentLayout is given to new containers.
	CurrentLayout = SecondLayout
)
