// Package manual finds the code in the project's Markdown files, so that specs can run it.
package manual

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/text"
)

// Inline is the Kind of code within a sentence.
const Inline = "inline"

// Code is a block or a span of code.
type Code struct {
	// Place is its file and line, and Heading the last one above it.
	Place, Heading string
	// Kind is all that follows a block's opening fence, such as "yaml compose". An indented block has none.
	Kind string
	Text string
}

// Pages lists the Markdown files of a checkout.
func Pages(root string) (pages []string, err error) {
	err = fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (name[0] == '.' || name == "bin" || name == "dist"):
			return fs.SkipDir
		case path.Ext(name) == ".md":
			pages = append(pages, name)
		}
		return nil
	})
	return pages, err
}

// Read returns the code of one page, in order.
func Read(root, page string) (all []Code, err error) {
	source, err := fs.ReadFile(os.DirFS(root), page)
	if err != nil {
		return nil, err
	}
	var heading string
	add := func(kind string, lines ...text.Segment) {
		var code strings.Builder
		place := page
		for i, line := range lines {
			if i == 0 {
				place = fmt.Sprintf("%s:%d", page, 1+bytes.Count(source[:line.Start], []byte("\n")))
			}
			code.Write(line.Value(source))
		}
		all = append(all, Code{Place: place, Heading: heading, Kind: kind, Text: code.String()})
	}
	err = ast.Walk(goldmark.DefaultParser().Parse(text.NewReader(source)), func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Heading:
			heading = string(node.Lines().Value(source))
		case *ast.FencedCodeBlock:
			kind := ""
			if node.Info != nil {
				kind = string(node.Info.Value(source))
			}
			add(kind, linesOf(node)...)
		case *ast.CodeBlock:
			add("", linesOf(node)...)
		case *ast.CodeSpan:
			add(Inline, partsOf(node)...)
		}
		return ast.WalkContinue, nil
	})
	return all, err
}

func linesOf(block ast.Node) []text.Segment { return block.Lines().Sliced(0, block.Lines().Len()) }

func partsOf(span *ast.CodeSpan) (parts []text.Segment) {
	for child := span.FirstChild(); child != nil; child = child.NextSibling() {
		if part, ok := child.(*ast.Text); ok {
			parts = append(parts, part.Segment)
		}
	}
	return parts
}
