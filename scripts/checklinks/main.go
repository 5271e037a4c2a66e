// Command checklinks reports Markdown links to files and headings that do not
// exist. Links to other sites are not followed.
//
// Usage: checklinks FILE...
package main

import (
	"fmt"
	"io/fs"
	"log"
	"net/url"
	"os"
	"path"
	"strings"
	"unicode"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

func main() {
	log.SetFlags(0)
	files := os.Args[1:]
	if len(files) == 0 {
		log.Fatal("usage: checklinks FILE...")
	}
	faults := check(os.DirFS("."), files)
	if len(faults) > 0 {
		log.Fatal(strings.Join(faults, "\n"))
	}
	fmt.Printf("No broken link in %d files.\n", len(files))
}

func check(project fs.FS, files []string) (faults []string) {
	for _, file := range files {
		page, err := readPage(project, file)
		if err != nil {
			faults = append(faults, err.Error())
			continue
		}
		for _, link := range page.links {
			if err := follow(project, file, link); err != nil {
				faults = append(faults, fmt.Sprintf("%s: link %q: %v", file, link, err))
			}
		}
	}
	return faults
}

func follow(project fs.FS, from, link string) error {
	target, err := url.Parse(link)
	if err != nil || target.IsAbs() {
		return err
	}
	file := from
	if target.Path != "" {
		file = path.Join(path.Dir(from), target.Path)
	}
	if target.Fragment == "" || path.Ext(file) != ".md" {
		_, err := fs.Stat(project, file)
		return err
	}
	page, err := readPage(project, file)
	if err == nil && !page.anchors[target.Fragment] {
		return fmt.Errorf("%s has no such heading", file)
	}
	return err
}

type page struct {
	links   []string
	anchors map[string]bool
}

func readPage(project fs.FS, file string) (page, error) {
	source, err := fs.ReadFile(project, file)
	if err != nil {
		return page{}, err
	}
	p := page{anchors: map[string]bool{}}
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	err = ast.Walk(document, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Link:
			p.links = append(p.links, string(node.Destination))
		case *ast.Image:
			p.links = append(p.links, string(node.Destination))
		case *ast.Heading:
			p.addAnchor(plainText(node, source))
		}
		return ast.WalkContinue, nil
	})
	return p, err
}

func plainText(node ast.Node, source []byte) string {
	if leaf, ok := node.(*ast.Text); ok {
		return string(leaf.Value(source))
	}
	var all strings.Builder
	for child := node.FirstChild(); child != nil; child = child.NextSibling() {
		all.WriteString(plainText(child, source))
	}
	return all.String()
}

// addAnchor names a heading as GitHub does. goldmark's own IDs differ in
// underscores and letters outside ASCII.
func (p page) addAnchor(heading string) {
	base := strings.Map(func(r rune) rune {
		switch {
		case r == ' ':
			return '-'
		case r == '-' || r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r):
			return unicode.ToLower(r)
		}
		return -1
	}, heading)
	anchor := base
	for n := 1; p.anchors[anchor]; n++ {
		anchor = fmt.Sprintf("%s-%d", base, n)
	}
	p.anchors[anchor] = true
}
