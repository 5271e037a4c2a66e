package document

import (
	"strings"

	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"
)

// jsonTree turns valid JSON into YAML's nodes. It visits values in the order of
// the text, so it counts each line once.
type jsonTree struct {
	text         string
	offset, line int
}

func (t *jsonTree) build(value gjson.Result, depth int) (*yaml.Node, *Fault) {
	if value.Index > t.offset {
		t.line += strings.Count(t.text[t.offset:value.Index], "\n")
		t.offset = value.Index
	}
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value.Raw, Line: t.line}
	switch {
	case depth > MaxDepth:
		return nil, TooDeep(t.line)
	case value.Type == gjson.Null:
		node.Tag = NullTag
	case value.Type == gjson.String:
		node.Value = value.Str
	case value.Type == gjson.JSON:
		return t.buildCollection(value, depth)
	}
	return node, nil
}

func (t *jsonTree) buildCollection(value gjson.Result, depth int) (*yaml.Node, *Fault) {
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
			child, fault := t.build(part, depth+1)
			if fault != nil {
				return nil, fault
			}
			node.Content = append(node.Content, child)
		}
	}
	return node, nil
}
