package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
)

func init() { register(newValidateCommand) }

// validation is what validate found in one of its arguments.
type validation struct {
	File  string `json:"file"`
	Kind  string `json:"kind"`
	Valid bool   `json:"valid"`
	// Read lists the policy files that were read for it.
	Read     []string         `json:"policyFiles"`
	Error    *config.Error    `json:"error,omitempty"`
	Warnings []config.Warning `json:"warnings"`

	summary string
}

func newValidateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate FILE...",
		Short: "Check conflists and policy files",
		Long: `Check conflists and policy files as the plugin would read them. It needs no root.

Each argument is checked by itself. A conflist is checked together with the
policy files in its configPaths, and a folder as one set of policy files.
"-" is standard input. Warnings leave the exit status at 0.`,
		Example: `  ip-masq validate /etc/cni/net.d/10-pods.conflist
  ip-masq validate /etc/cni/ip-masq.d
  kubectl -n kube-system get configmap ip-masq-agent -o yaml | ip-masq validate -`,
		Args: cobra.MinimumNArgs(1),
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var results []validation
		var outcome error
		for _, name := range args {
			result := validate(name, cmd.InOrStdin())
			if results = append(results, result); !result.Valid {
				outcome = errFaultFound
			}
		}
		if err := printValidations(cmd.OutOrStdout(), results, *asJSON); err != nil {
			return err
		}
		return outcome
	}
	return cmd
}

func validate(name string, stdin io.Reader) validation {
	v := validation{File: name, Kind: "policy", Read: []string{}, Warnings: []config.Warning{}}
	settings, warnings, err := v.load(stdin)
	if err != nil {
		if !errors.As(err, &v.Error) {
			v.Error = &config.Error{Message: err.Error()}
		}
		return v
	}
	v.Valid, v.Warnings = true, append(v.Warnings, warnings...)
	for _, file := range settings.Files {
		v.Read = append(v.Read, file.Name)
	}
	v.summary = summarizeSettings(settings)
	if v.Kind != "policy" {
		v.summary += "; " + counted(len(v.Read), "policy file", "policy files")
	}
	return v
}

func (v *validation) load(stdin io.Reader) (*config.Settings, []config.Warning, error) {
	files, err := v.read(stdin)
	if err != nil {
		return nil, nil, err
	}
	if v.Kind != "folder" && conflist.IsConflist(files[0]) {
		v.Kind = "conflist"
		network, err := conflist.Load(files[0])
		if err != nil {
			return nil, nil, err
		}
		return network.Settings, network.Warnings, nil
	}
	source, err := config.ParseFiles(files)
	if err != nil {
		return nil, nil, err
	}
	settings, warnings := config.Merge(&config.Source{}, source, false)
	return settings, warnings, nil
}

func (v *validation) read(stdin io.Reader) ([]config.File, error) {
	if v.File == "-" {
		file, err := config.ReadStream("stdin", stdin)
		return []config.File{file}, err
	}
	if info, err := os.Stat(v.File); err == nil && info.IsDir() {
		v.Kind = "folder"
		return config.ReadFiles([]string{v.File})
	}
	file, err := config.ReadFile(v.File)
	return []config.File{file}, err
}

func summarizeSettings(s *config.Settings) string {
	parts := []string{fmt.Sprintf("%s kept, %d masqueraded", counted(len(s.Base.Network.Keep), "range", "ranges"), len(s.Base.Network.Masquerade))}
	if count := len(s.Base.SNAT); count > 0 {
		parts = append(parts, counted(count, "snat entry", "snat entries"))
	}
	if count := len(s.Workloads); count > 0 {
		parts = append(parts, counted(count, "workload", "workloads"))
	}
	return strings.Join(parts, ", ")
}

func counted(count int, one, many string) string {
	if count == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", count, many)
}

func printValidations(w io.Writer, results []validation, asJSON bool) error {
	if asJSON {
		return printJSON(w, struct {
			Files []validation `json:"files"`
		}{results})
	}
	var out strings.Builder
	paint := colorsFor(w)
	for _, v := range results {
		for _, warning := range v.Warnings {
			fmt.Fprintf(&out, "%s %s\n", paint.yellow("warning:"), safe(warning.String()))
		}
		if v.Valid {
			fmt.Fprintf(&out, "%s %s: %s\n", paint.green("ok:"), safe(v.File), v.summary)
		} else {
			fmt.Fprintf(&out, "%s %s\n", paint.red("error:"), safe(v.Error.Error()))
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}
