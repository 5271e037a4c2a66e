package document

import (
	"go.yaml.in/yaml/v3"

	"ip-masq/pkg/policy"
)

// Position maps the lines of the text being read to those of its file.
type Position struct {
	File string
	// Offset is the number of the file's lines that come before the text.
	Offset int
	// Pinned puts all of the text at line Offset: it is a quoted string whose
	// line breaks are escapes, or the runtime's copy of a conflist.
	Pinned bool
}

// Line places a line of the text. 0 stands for the whole text.
func (p Position) Line(number int) policy.Origin {
	if p.Pinned || number == 0 {
		return policy.Origin{File: p.File, Line: p.Offset}
	}
	return policy.Origin{File: p.File, Line: p.Offset + number}
}

// At places a node of the text.
func (p Position) At(node *yaml.Node) policy.Origin { return p.Line(node.Line) }

// Inside returns the position of a text that is the value of one of this text's strings.
func (p Position) Inside(node *yaml.Node) Position {
	return Position{File: p.File, Offset: p.At(node).Line, Pinned: node.Style&yaml.LiteralStyle == 0}
}
