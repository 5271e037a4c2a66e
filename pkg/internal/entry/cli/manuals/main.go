// Command manuals writes the man pages and shell completions that the packages
// ship. It is a program of its own so that the Markdown renderer stays out of
// ip-masq.
//
// Usage: manuals DIR VERSION
package main

import (
	"errors"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"ip-masq/pkg/internal/entry/cli"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: manuals DIR VERSION")
	}
	if err := write(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func write(dir, version string) error {
	manDir := filepath.Join(dir, "man")
	if err := os.MkdirAll(manDir, 0o755); err != nil {
		return err
	}
	root := cli.NewRoot()
	root.DisableAutoGenTag = true
	escapeMarkdown(root)
	return errors.Join(
		doc.GenManTree(root, &doc.GenManHeader{Section: "8", Source: "ip-masq " + version, Manual: "ip-masq"}, manDir),
		root.GenBashCompletionFileV2(filepath.Join(dir, "completion.bash"), true),
		root.GenFishCompletionFile(filepath.Join(dir, "completion.fish"), true),
		root.GenZshCompletionFile(filepath.Join(dir, "completion.zsh")),
	)
}

// escapeMarkdown keeps help text as it is: cobra's renderer takes it for Markdown.
func escapeMarkdown(cmd *cobra.Command) {
	cmd.Long = strings.NewReplacer("*", `\*`, "_", `\_`, "<", `\<`).Replace(cmd.Long)
	for _, child := range cmd.Commands() {
		escapeMarkdown(child)
	}
}
