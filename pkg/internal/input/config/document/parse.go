// Package document turns a user's YAML or JSON into trees whose nodes know
// their lines, at a bounded cost. It knows nothing of what the keys mean.
package document

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// MaxElements and MaxDepth keep hostile input cheap.
	MaxElements = 300_000
	MaxDepth    = 32
	// maxRepaired is the size up to which YAML that fails is repaired and parsed again.
	maxRepaired = 2 << 20

	// NullTag marks a node with no value.
	NullTag = "!!null"
)

// Fault says why a text cannot be parsed. Line is 0 if the whole text is to blame.
type Fault struct {
	Line            int
	Message, Remedy string
}

// TooDeep is the fault of nesting beyond MaxDepth.
func TooDeep(line int) *Fault {
	return &Fault{line, fmt.Sprintf("nested more than %d levels deep", MaxDepth), "remove the nesting, or the alias that refers to itself"}
}

// Decode returns a file as UTF-8, by its byte-order mark if it has one.
func Decode(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	// Text copied from a web page has no-break spaces.
	return bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")), err
}

// Parser spends one budget over all its texts, so that many small bombs do no
// more harm than one.
type Parser struct{ elements int }

// Parse returns a tree for each document. JSON and YAML give trees of one shape.
func (p *Parser) Parse(text []byte) ([]*yaml.Node, *Fault) {
	elements := countElements(text)
	p.elements += elements
	if p.elements > MaxElements {
		return nil, &Fault{0, fmt.Sprintf("more than %d keys and list items", MaxElements), "join neighbouring ranges, and remove what is not policy"}
	}
	// Not all JSON is YAML to the library, which is also the slower of the two.
	if json.Valid(text) {
		whole := string(text)
		root := gjson.Parse(whole)
		root.Index = len(whole) - len(strings.TrimLeft(whole, " \t\r\n"))
		node, fault := (&jsonTree{text: whole, line: 1}).build(root, 0)
		return []*yaml.Node{node}, fault
	}
	documents, err := parseYAML(text)
	if err == nil {
		return documents, nil
	}
	if line := mixedIndentation(text); line > 0 {
		return nil, &Fault{line, "indented with a tab, where other lines have spaces", "indent with spaces alone"}
	}
	// The second try counts toward the limits as the first did.
	p.elements += elements
	if p.elements <= MaxElements && len(text) <= maxRepaired {
		documents, err = parseYAML(repairYAML(text))
	}
	if err != nil {
		return nil, syntaxFault(text, err)
	}
	return documents, nil
}

// countElements estimates from above how many entries a parser would make of
// text. The YAML library has no limit of its own, and spends about 200 bytes
// on an entry that takes two to write.
func countElements(text []byte) int {
	count, inComment := bytes.Count(text, []byte("! ")), 0
	blank := func(i int) bool { return i < 0 || i >= len(text) || text[i] <= ' ' || text[i] > '~' }
	commented := false
	for i, c := range text {
		switch c {
		case '\n', '\r':
			commented, inComment = false, 0
		case '"', '\'', 0x85, 0xa8, 0xa9:
			// What looked like a comment may have been inside a string, or may
			// end here in one of YAML's Unicode line breaks.
			count += inComment
			commented, inComment = false, 0
		case '#':
			commented = commented || i == 0 || text[i-1] == ' ' || text[i-1] == '\n'
		case ':', '-', ',', '[', '{', '?':
			joined := c == '-' || c == ':' && i > 0 && bytes.IndexByte([]byte(`"']},[ `), text[i-1]) < 0
			switch {
			case joined && !blank(i+1):
			case commented:
				inComment++
			default:
				count++
			}
		}
	}
	return count
}
