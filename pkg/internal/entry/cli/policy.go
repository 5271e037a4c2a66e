package cli

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/served"
	"ip-masq/pkg/internal/input/config"
)

func init() { register(newPolicyCommand) }

type networkPolicy struct {
	Network     string         `json:"network"`
	Revision    string         `json:"revision"`
	PolicyFiles []string       `json:"policyFiles"`
	Values      []config.Value `json:"values"`
	// Auto is set under masquerade: auto.
	Auto served.Status `json:"auto,omitzero"`
	// Fault says why the files are not in force.
	Fault string   `json:"fault,omitempty"`
	Notes []string `json:"notes"`
}

func newPolicyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "policy [NETWORK]",
		Short: "Show the merged policy, and where each value is written",
		Long: `Show what a container that starts now gets: the defaults, the conflist entry and
the policy files merged, each value with its file and line.

If a file is bad, the last good policy is shown, and the exit status is 1.`,
		Example: `  ip-masq policy
  ip-masq policy pods | grep -v 'default$'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		node, err := inventory.ReadAnywhere(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
		if err != nil {
			return err
		}
		policies, err := policiesOf(node, args)
		if err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(cmd.OutOrStdout(), struct {
				Networks []networkPolicy `json:"networks"`
			}{policies})
		} else {
			err = printPolicies(cmd.OutOrStdout(), policies)
		}
		if err == nil && slices.ContainsFunc(policies, func(p networkPolicy) bool { return p.Fault != "" }) {
			return errFaultFound
		}
		return err
	}
	return cmd
}

// policiesOf returns all networks', or that of the one that is wanted.
func policiesOf(node *inventory.Snapshot, wanted []string) ([]networkPolicy, error) {
	networks, err := node.Networks()
	if err != nil {
		return nil, err
	}
	policies, known := []networkPolicy{}, []string{}
	for _, n := range networks {
		known = append(known, n.Name)
		if len(wanted) == 0 || names.NetworkFits(wanted[0], n.Name) {
			policies = append(policies, policyOf(node, n))
		}
	}
	if len(wanted) > 0 && len(policies) == 0 {
		return nil, fmt.Errorf("no network named %q has used ip-masq here; those that have: %s", wanted[0], cmp.Or(words.Summary(known), "none"))
	}
	return policies, nil
}

func policyOf(node *inventory.Snapshot, n inventory.Network) networkPolicy {
	p := networkPolicy{Network: n.Name, PolicyFiles: []string{}, Values: []config.Value{}, Notes: []string{}}
	if n.Fault != nil {
		p.Fault = n.Fault.Error()
	}
	if n.Current == nil {
		return p
	}
	p.Revision, p.Values = n.Current.ID, n.Current.Values()
	p.Auto = served.Judge(node.Facts(n.Name), n.Current.Settings)
	for _, file := range n.Current.Settings.Files {
		p.PolicyFiles = append(p.PolicyFiles, file.Name)
	}
	if n.Fault != nil {
		p.Notes = append(p.Notes, "this is the last good policy, and its lines are as they were then")
	}
	if slices.ContainsFunc(p.Values, func(v config.Value) bool { return v.From == config.FromUnknownFile }) {
		p.Notes = append(p.Notes, "an earlier release stored this policy, without the file and line of some values")
	}
	for _, choice := range node.Policies().Cluster().Choices(&n.Current.Settings.Egress) {
		p.Notes = append(p.Notes, choice.Describe())
	}
	var olderFiles, olderEntry int
	for _, r := range node.Live {
		if r.Network != n.Name {
			continue
		}
		switch own, err := node.RevisionOf(r); {
		case err != nil || own.SameInput(n.Current):
		case own.Wrapped == n.Current.Wrapped && slices.Equal(own.Entry, n.Current.Entry):
			olderFiles++
		default:
			olderEntry++
		}
	}
	if olderFiles > 0 {
		p.Notes = append(p.Notes, counted(olderFiles, "attachment follows", "attachments follow")+" earlier policy files until you run ip-masq sync")
	}
	if olderEntry > 0 {
		p.Notes = append(p.Notes, counted(olderEntry, "attachment follows", "attachments follow")+" another conflist entry until restarted")
	}
	return p
}

func printPolicies(w io.Writer, policies []networkPolicy) error {
	if len(policies) == 0 {
		_, err := fmt.Fprintln(w, "No network has used ip-masq here yet; ip-masq validate checks the files.")
		return err
	}
	paint := colorsFor(w)
	for i, p := range policies {
		if i > 0 {
			fmt.Fprintln(w)
		}
		fmt.Fprintf(w, "Network %s, policy %.8s\n", safe(p.Network), p.Revision)
		if p.Fault != "" {
			fmt.Fprintln(w, paint.red("Fault:"), safe(p.Fault))
		}
		if text := p.Auto.Describe(p.Network); text != "" {
			fmt.Fprintln(w, "Auto:", safe(text))
		}
		for _, note := range p.Notes {
			fmt.Fprintln(w, paint.yellow("Note:"), safe(note))
		}
		t := newTable("KEY", "VALUE", "FROM")
		for _, v := range p.Values {
			t.add(v.Key, v.Text, cmp.Or(config.Place(v.Origin), string(v.From)))
		}
		if err := t.print(w); err != nil {
			return err
		}
	}
	return nil
}
