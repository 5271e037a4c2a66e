package cli

import (
	"io"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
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
	// FixedAddresses and Gateways are those that its snat entries name.
	FixedAddresses []netip.Addr `json:"fixedAddresses,omitempty"`
	Gateways       []string     `json:"gateways,omitempty"`
	Policy         struct {
		Revision string         `json:"revision"`
		Workload policy.Origin  `json:"workload,omitzero"`
		Request  config.Request `json:"request,omitzero"`
		// Labels are those by which the workload was chosen.
		Labels config.Labels `json:"labels,omitempty"`
	} `json:"policy"`
}

func newListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list [CONTAINER]",
		Aliases: []string{"ls"},
		Short:   "List the containers' interfaces that ip-masq looks after",
		Long: `List each container interface that ip-masq knows, oldest first. CONTAINER is an ID
or the start of one, a name or an address; all that it fits are listed.

POLICY starts with the version of the network's configuration that the rules
follow. After an edit, containers differ in it until "ip-masq sync". It adds
+workload if an entry of workloads matches, and +request if the container has
asked for something. A dead container stays listed until its rules are removed.

EGRESS has the fixed addresses and the gateways of the container's snat entries.
"ip-masq explain" says which connections take them.`,
		Example: `  ip-masq list
  ip-masq list --network pods billing/api-0
  ip-masq list --json | jq -r '.attachments[] | select(.namespace == "billing") | .addresses[]'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeContainer,
	}
	network := cmd.Flags().String("network", "", "only the network of this `name`")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		log := stderrLogger(cmd, slog.LevelWarn)
		node, err := inventory.ReadAnywhere(dataDir(cmd), log)
		if err != nil {
			return err
		}
		chosen := node.Records
		if cmd.Flags().Changed("network") {
			chosen = slices.DeleteFunc(slices.Clone(chosen), func(r *records.Record) bool { return !names.NetworkFits(*network, r.Network) })
		}
		if len(args) > 0 {
			chosen, _ = inventory.Closest(chosen, args[0])
		}
		rows := listAttachments(node, chosen, log)
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), struct {
				Attachments []listedAttachment `json:"attachments"`
			}{rows})
		}
		return printAttachments(cmd.OutOrStdout(), rows)
	}
	return cmd
}

func listAttachments(node *inventory.Snapshot, chosen []*records.Record, log *slog.Logger) []listedAttachment {
	rows := make([]listedAttachment, len(chosen))
	for i, r := range chosen {
		row := listedAttachment{
			Attachment: r.Attachment, Identity: inventory.IdentityOf(r), Addresses: r.Owned(),
			Backend: r.Backend, Wrapped: r.Wrapped, Added: r.Added,
		}
		row.State, row.Reason = node.Status(r)
		row.Policy.Revision, row.Policy.Request, row.Policy.Labels = r.Revision, r.Container.Request, r.Container.Labels
		if rev, err := node.RevisionOf(r); err != nil {
			log.Warn("cannot tell which workload a container matches", "error", err)
		} else if w := rev.Settings.Workload(r.Container); w != nil {
			row.Policy.Workload = w.Origin
		}
		if p, err := node.PolicyOf(r); err == nil { // a lost policy has been logged
			row.addEgress(p.SNAT, r.Subject())
		}
		rows[i] = row
	}
	return rows
}

func (row *listedAttachment) addEgress(entries []policy.SNAT, c policy.Container) {
	for _, entry := range entries {
		if entry.Gateway != "" {
			row.Gateways = append(row.Gateways, entry.Gateway)
		}
		if one := entry.Pool.OfContainer(c); c.OneOfPool && one.IsValid() {
			row.FixedAddresses = append(row.FixedAddresses, one)
		} else if slices.ContainsFunc(row.Addresses, func(own netip.Addr) bool { return own.BitLen() == entry.To.BitLen() }) {
			row.FixedAddresses = append(row.FixedAddresses, entry.Sources().Addresses...)
		}
	}
	slices.Sort(row.Gateways)
	slices.SortFunc(row.FixedAddresses, netip.Addr.Compare)
	row.Gateways, row.FixedAddresses = slices.Compact(row.Gateways), slices.Compact(row.FixedAddresses)
}

// egress counts the rest of a long list of addresses.
func (row *listedAttachment) egress() string {
	const most = 3
	var parts []string
	for _, addr := range row.FixedAddresses[:min(len(row.FixedAddresses), most)] {
		parts = append(parts, addr.String())
	}
	if rest := len(row.FixedAddresses) - most; rest > 0 {
		parts = append(parts, "+"+strconv.Itoa(rest))
	}
	for _, name := range row.Gateways {
		parts = append(parts, "gateway:"+name)
	}
	return strings.Join(parts, ",")
}

func printAttachments(w io.Writer, rows []listedAttachment) error {
	const revisionDigits = 8
	t := newTable("CONTAINER", "NAME", "NETWORK", "INTERFACE", "ADDRESSES", "EGRESS", "BACKEND", "POLICY", "STATE")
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
		t.add(names.ShortID(row.ContainerID), row.Qualified(), row.Network, row.IfName, strings.Join(addresses, ","), row.egress(), string(row.Backend), summary, row.State)
	}
	return t.print(w)
}
