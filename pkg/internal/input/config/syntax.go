package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"ip-masq/pkg/policy"
)

// decodeText returns a file as UTF-8, by its byte-order mark if it has one.
func decodeText(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	// Text copied from a web page has no-break spaces.
	return bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")), err
}

// documents parses JSON or YAML into trees of one shape.
func (r *reader) documents(text []byte) ([]*yaml.Node, error) {
	elements := countElements(text)
	if r.elements += elements; r.elements > maxElements {
		return nil, invalid(r.line(0), fmt.Sprintf("more than %d keys and list items", maxElements),
			fmt.Sprintf("a policy holds at most %d ranges; remove what is not policy", maxRanges))
	}
	// Not all JSON is YAML to the library, which is also the slower of the two.
	if json.Valid(text) {
		whole := string(text)
		root := gjson.Parse(whole)
		root.Index = len(whole) - len(strings.TrimLeft(whole, " \t\r\n"))
		node, err := (&jsonTree{reader: r, text: whole, line: 1}).build(root, 0)
		return []*yaml.Node{node}, err
	}
	documents, err := parseYAML(text)
	if err == nil {
		return documents, nil
	}
	if line := mixedIndentation(text); line > 0 {
		return nil, invalid(r.line(line), "indented with a tab, where other lines have spaces", "indent with spaces alone")
	}
	// The second try counts toward the limits as the first did.
	if r.elements += elements; r.elements <= maxElements && len(text) <= MaxBytes/4 {
		if documents, err = parseYAML(repairYAML(text)); err == nil {
			return documents, nil
		}
	}
	return nil, r.syntaxError(text, err)
}

func parseYAML(text []byte) ([]*yaml.Node, error) {
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			restoreBareTags(text, documents)
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		documents = append(documents, document.Content...)
	}
}

// restoreBareTags marks the values written as "! value". The library drops that
// tag without a trace, but people who know iptables mean "not" by it.
func restoreBareTags(text []byte, documents []*yaml.Node) {
	if !bytes.Contains(text, []byte("! ")) {
		return
	}
	type spot struct{ line, column int }
	marks, at := map[spot]bool{}, spot{line: 1}
	for i, r := range string(text) {
		if at.column++; r == '\n' {
			at = spot{line: at.line + 1}
		} else if bytes.HasPrefix(text[i:], []byte("! ")) {
			marks[at] = true
		}
	}
	for pending := slices.Clone(documents); len(pending) > 0; {
		node := pending[0]
		if pending = append(pending[1:], node.Content...); marks[spot{node.Line, node.Column}] {
			node.Tag, node.Style = "!", node.Style|yaml.TaggedStyle
		}
	}
}

// repairYAML rewrites two things that have one meaning but that the library
// refuses: tabs, and an unquoted IPv6 range such as ::/0 inside brackets.
func repairYAML(text []byte) []byte {
	return []byte(strings.NewReplacer("\t", "  ", "[::", "[0::", ",::", ",0::", " ::", " 0::").Replace(string(text)))
}

// mixedIndentation returns the first line that starts with a tab, if another
// starts with a space. How such lines nest depends on the editor's tab width.
func mixedIndentation(text []byte) int {
	number, firstTab, spaces := 0, 0, false
	for line := range bytes.Lines(text) {
		number++
		if content := bytes.TrimSpace(line); len(content) == 0 || content[0] == '#' {
			continue
		}
		spaces = spaces || line[0] == ' '
		if firstTab == 0 && line[0] == '\t' {
			firstTab = number
		}
	}
	if !spaces {
		return 0
	}
	return firstTab
}

func (r *reader) syntaxError(text []byte, err error) error {
	if bytes.IndexByte(text, 0) >= 0 {
		return invalid(r.line(0), "not text: it holds NUL bytes", "save it as UTF-8, or as UTF-16 with a byte-order mark")
	}
	// The library gives the line only as part of its message.
	line, cause := 1, strings.TrimPrefix(err.Error(), "yaml: ")
	if rest, hasLine := strings.CutPrefix(cause, "line "); hasLine {
		number, after, _ := strings.Cut(rest, ": ")
		line, _ = strconv.Atoi(number)
		cause = after
	}
	remedy := "check the indentation, quotes and brackets from there on, and that the file is whole"
	switch {
	case bytes.Contains(text, []byte("```")):
		remedy = "remove the lines with Markdown's ```"
	case bytes.Contains(text, []byte("// ")):
		remedy = "start comments with #, not //"
	case bytes.Contains(text, []byte("{{")):
		remedy = "fill in the {{ template }}: nothing is expanded here"
	}
	return invalid(r.line(line), fmt.Sprintf("not valid YAML or JSON: %.200s", cause), remedy)
}

// jsonTree turns valid JSON into YAML's nodes. It visits values in the order of
// the text, so it counts each line once.
type jsonTree struct {
	reader       *reader
	text         string
	offset, line int
}

func (t *jsonTree) build(value gjson.Result, depth int) (*yaml.Node, error) {
	if value.Index > t.offset {
		t.line += strings.Count(t.text[t.offset:value.Index], "\n")
		t.offset = value.Index
	}
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value.Raw, Line: t.line}
	switch {
	case depth > maxDepth:
		return nil, tooDeep(t.reader.line(t.line))
	case value.Type == gjson.Null:
		node.Tag = nullTag
	case value.Type == gjson.String:
		node.Value = value.Str
	case value.Type == gjson.JSON:
		return t.buildCollection(value, depth)
	}
	return node, nil
}

func (t *jsonTree) buildCollection(value gjson.Result, depth int) (*yaml.Node, error) {
	node := &yaml.Node{Kind: yaml.SequenceNode, Line: t.line}
	if value.IsObject() {
		node.Kind = yaml.MappingNode
	}
	for key, item := range value.ForEach {
		parts := []gjson.Result{key, item}
		if node.Kind == yaml.SequenceNode {
			parts = parts[1:]
		}
		for _, part := range parts {
			child, err := t.build(part, depth+1)
			if err != nil {
				return nil, err
			}
			node.Content = append(node.Content, child)
		}
	}
	return node, nil
}

// position maps the lines of the text being read to those of its file.
type position struct {
	file string
	// offset is the number of the file's lines that come before the text.
	offset int
	// pinned puts all of the text at line offset: it is a quoted string whose
	// line breaks are escapes, or the runtime's copy of a conflist.
	pinned bool
}

func (p position) line(number int) policy.Origin {
	if p.pinned || number == 0 {
		return policy.Origin{File: p.file, Line: p.offset}
	}
	return policy.Origin{File: p.file, Line: p.offset + number}
}

func (p position) at(node *yaml.Node) policy.Origin { return p.line(node.Line) }
