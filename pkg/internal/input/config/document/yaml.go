package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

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

func syntaxFault(text []byte, err error) *Fault {
	if bytes.IndexByte(text, 0) >= 0 {
		return &Fault{0, "not text: it holds NUL bytes", "save it as UTF-8, or as UTF-16 with a byte-order mark"}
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
	case strings.Contains(cause, "alphabetic or numeric") && bytes.Contains(text, []byte("*.")):
		remedy = `put a name that starts with * in quotes, as in "*.partner.example"`
	case bytes.Contains(text, []byte("```")):
		remedy = "remove the lines with Markdown's ```"
	case bytes.Contains(text, []byte("// ")):
		remedy = "start comments with #, not //"
	case bytes.Contains(text, []byte("{{")):
		remedy = "fill in the {{ template }}: nothing is expanded here"
	}
	return &Fault{line, fmt.Sprintf("not valid YAML or JSON: %.200s", cause), remedy}
}
