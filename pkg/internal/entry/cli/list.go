package cli

import (
	"io"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/policy"
)

func init() { register(newListCommand) }

// listedAttachment is one row of list.
type listedAttachment struct {
	names.Attachment
	config.Identity
	Addresses []netip.Addr `json:"addresses"`
	Backend   backend.Name `json:"backend"`
	Wrapped   bool         `json:"wrapped"`
	Added     time.Time    `json:"added"`
	State     string       `json:"state"`
	// Reason says why a container is not known to be live.
	Reason string `json:"reason,omitempty"`
	Policy struct {
		Revision string         `json:"revision"`
		Workload policy.Origin  `json:"workload,omitzero"`
		Request  config.Request `json:"request,omitzero"`
	} `json:"policy"`
}

func newListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the containers' interfaces that ip-masq looks after",
		Long: `List each container interface that has a record, oldest first.

POLICY starts with the version of the network's configuration that the rules
follow. After an edit, containers differ in it until "ip-masq sync". It adds
+workload if an entry of workloads matches, and +request if the container has
asked for something. A dead container stays listed until it is swept.`,
		Example: `  ip-masq list
  ip-masq list --json | jq -r '.attachments[] | select(.namespace == "billing") | .addresses[]'`,
		Args: cobra.NoArgs,
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		rows, err := listAttachments(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), struct {
				Attachments []listedAttachment `json:"attachments"`
			}{rows})
		}
		return printAttachments(cmd.OutOrStdout(), rows)
	}
	return cmd
}

func listAttachments(dir string, log *slog.Logger) ([]listedAttachment, error) {
	node, err := inventory.ReadAnywhere(dir, log)
	if err != nil {
		return nil, err
	}
	rows := make([]listedAttachment, len(node.Records))
	for i, r := range node.Records {
		row := listedAttachment{
			Attachment: r.Attachment, Identity: inventory.IdentityOf(r), Addresses: r.Owned(),
			Backend: r.Backend, Wrapped: r.Wrapped, Added: r.Added,
		}
		row.State, row.Reason = node.Status(r)
		row.Policy.Revision, row.Policy.Request = r.Revision, r.Container.Request
		if rev, err := node.RevisionOf(r); err != nil {
			log.Warn("not showing a workload", "error", err)
		} else if w := rev.Settings.Workload(r.Container); w != nil {
			row.Policy.Workload = w.Origin
		}
		rows[i] = row
	}
	return rows, nil
}

func printAttachments(w io.Writer, rows []listedAttachment) error {
	const revisionDigits = 8
	t := newTable("CONTAINER", "NAME", "NETWORK", "INTERFACE", "ADDRESSES", "BACKEND", "POLICY", "STATE")
	for _, row := range rows {
		var addresses []string
		for _, addr := range row.Addresses {
			addresses = append(addresses, addr.String())
		}
		summary := row.Policy.Revision[:min(len(row.Policy.Revision), revisionDigits)]
		if row.Policy.Workload != (policy.Origin{}) {
			summary += "+workload"
		}
		if !row.Policy.Request.IsZero() {
			summary += "+request"
		}
		t.add(names.ShortID(row.ContainerID), row.Qualified(), row.Network, row.IfName, strings.Join(addresses, ","), string(row.Backend), summary, row.State)
	}
	return t.print(w)
}
