// Package refusal is an error with a kind and a remedy. Each way in gives the kind its own code.
package refusal

// Kind says what the caller can do about it.
type Kind int

// The kinds.
const (
	// Unworkable is for settings or input that cannot work on this node.
	Unworkable Kind = iota
	// Undecodable is for a call whose input is not in the form that its protocol asks for.
	Undecodable
	// Unreadable is for a file that could not be read.
	Unreadable
	// NoContainer is for an attachment that is unknown, or not live.
	NoContainer
	// NotYet is for what time may mend.
	NotYet
	// Drift is for a kernel that differs from the records.
	Drift
)

// Error is a refusal.
type Error struct {
	Kind            Kind
	Message, Remedy string
}

// New returns one.
func New(kind Kind, message, remedy string) error { return &Error{kind, message, remedy} }

// Cannot is for a setting that this node is unable to honour.
func Cannot(setting, why, remedy string) error {
	return New(Unworkable, setting+" cannot work on this node: "+why, remedy)
}

func (e *Error) Error() string {
	if e.Remedy == "" {
		return e.Message
	}
	return e.Message + "; " + e.Remedy
}
