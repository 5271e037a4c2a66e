package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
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
		Use:   "validate [FILE...]",
		Short: "Check conflists and policy files",
		Long: `Check conflists and policy files as the plugin would read them. It needs no root.

Each argument is checked by itself. A conflist is checked together with the
policy files in its configPaths, and a folder as one set of policy files.
"-" is standard input. Warnings leave the exit status at 0, unless you give --strict.

With no argument it checks this node's conflists that have ip-masq, and
/etc/cni/ip-masq.d. As root it also finds edits that the plugin has refused.`,
		Example: `  ip-masq validate --strict
  ip-masq validate /etc/cni/net.d/10-pods.conflist
  ip-masq validate /etc/cni/ip-masq.d
  kubectl -n kube-system get configmap ip-masq-agent -o yaml | ip-masq validate -`,
		Args: cobra.ArbitraryArgs,
	}
	asJSON := addJSONFlag(cmd)
	strict := cmd.Flags().Bool("strict", false, "exit 1 on warnings too")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		results, err := validateAll(cmd, args)
		if err != nil {
			return err
		}
		if err := printValidations(cmd.OutOrStdout(), results, *asJSON); err != nil {
			return err
		}
		if slices.ContainsFunc(results, func(v validation) bool { return !v.Valid || *strict && len(v.Warnings) > 0 }) {
			return errFaultFound
		}
		return nil
	}
	return cmd
}

func validateAll(cmd *cobra.Command, args []string) (results []validation, err error) {
	if len(args) == 0 {
		return validateNode(conflist.UsualLayout(), config.DefaultConfigPath, dataDir(cmd))
	}
	for _, name := range args {
		results = append(results, validate(name, cmd.InOrStdin()))
	}
	return results, nil
}

func newValidation(name, kind string) validation {
	return validation{File: name, Kind: kind, Read: []string{}, Warnings: []config.Warning{}}
}

func validate(name string, stdin io.Reader) validation {
	v := newValidation(name, "policy")
	v.take(v.load(stdin))
	return v
}

func (v *validation) take(loaded *conflist.Loaded, err error) {
	if err == nil {
		if flaws := loaded.Settings.Flaws(); len(flaws) > 0 {
			err = flaws[0]
		}
	}
	if err != nil {
		if !errors.As(err, &v.Error) {
			v.Error = &config.Error{Message: err.Error()}
		}
		return
	}
	v.Valid = true
	v.Warnings = append(append(v.Warnings, loaded.Warnings...), loaded.Ineffective()...)
	for _, file := range loaded.Settings.Files {
		v.Read = append(v.Read, file.Name)
	}
	v.summary = summarizeSettings(loaded.Settings)
	if v.Kind != "policy" {
		v.summary += "; " + counted(len(v.Read), "policy file", "policy files")
	}
}

// load returns policy files as the settings of no network.
func (v *validation) load(stdin io.Reader) (*conflist.Loaded, error) {
	files, err := v.read(stdin)
	if err != nil {
		return nil, err
	}
	if v.Kind != "folder" && conflist.IsConflist(files[0]) {
		v.Kind = "conflist"
		return conflist.Load(files[0])
	}
	source, err := config.ParseFiles(files)
	if err == nil {
		err = config.CheckTogether(&config.Source{}, source)
	}
	if err != nil {
		return nil, err
	}
	settings, warnings := config.Merge(&config.Source{}, source, false)
	return &conflist.Loaded{Settings: settings, Warnings: warnings}, nil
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
	if count := len(s.Egress.Gateways); count > 0 {
		parts = append(parts, counted(count, "gateway", "gateways"))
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
