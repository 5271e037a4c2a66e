package lab

import (
	"regexp"
	"time"
)

// LetTimePass makes it seem that long since the node last looked for its dead.
func (n *Node) LetTimePass(d time.Duration) error { return n.setSwept(time.Now().Add(-d)) }

// ForgetSweeps makes it seem that the node has never looked for its dead.
func (n *Node) ForgetSweeps() error { return n.setSwept(time.Time{}) }

func (n *Node) setSwept(at time.Time) error {
	const path = DataDir + "/state.json"
	state, err := n.ReadFile(path)
	if err != nil {
		return err
	}
	return n.WriteFile(path, regexp.MustCompile(`"swept":"[^"]*"`).ReplaceAllString(state, `"swept":"`+at.UTC().Format(time.RFC3339)+`"`))
}
