package lab

import (
	"regexp"
	"time"
)

// LetTimePass makes it seem that long since the node last looked for its dead.
func (n *Node) LetTimePass(d time.Duration) error {
	const path = DataDir + "/state.json"
	state, err := n.ReadFile(path)
	if err != nil {
		return err
	}
	then := time.Now().Add(-d).UTC().Format(time.RFC3339)
	return n.WriteFile(path, regexp.MustCompile(`("(?:swept|rollCalled)":)"[^"]*"`).ReplaceAllString(state, `$1"`+then+`"`))
}
