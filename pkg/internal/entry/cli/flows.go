package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/tools/flows"
)

func init() { register(newFlowsCommand) }

func newFlowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [ADDR[:PORT]]",
		Short: "Show which container is behind each connection",
		Long: `Show the connections that containers have opened, and the source that each far
end sees. ADDR:PORT picks those with that source, before or after translation.

The kernel forgets a connection soon after it ends. To look further back, keep
the output of --follow, which has one line for each new connection, and one
wherever the kernel had to drop some.`,
		Example: `  # Who was that in the server's log?
  ip-masq flows 192.0.2.1:40123

  # An audit log
  ip-masq flows --follow --json >> flows.jsonl`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "print each new connection, until interrupted")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var filter sourceFilter
		if len(args) > 0 {
			if filter.AddrPort, err = parseEndpoint(args[0]); err != nil {
				return err
			}
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		n, err := inventory.Read(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
		if err != nil {
			return err
		}
		if *follow {
			return followFlows(cmd, n, filter, *asJSON)
		}
		return listFlows(cmd, n, filter, *asJSON)
	}
	return cmd
}

// sourceFilter passes all flows if it is zero, and any port if it has none.
type sourceFilter struct{ netip.AddrPort }

func (s sourceFilter) passes(f flows.Flow) bool {
	fits := func(end netip.AddrPort) bool {
		return end.Addr() == s.Addr() && (s.Port() == 0 || end.Port() == s.Port())
	}
	return !s.IsValid() || fits(f.TranslatedSource) || fits(f.Source)
}

func listFlows(cmd *cobra.Command, n *inventory.Snapshot, filter sourceFilter, asJSON bool) error {
	found := []flows.Flow{}
	err := flows.Each(n, func(f flows.Flow) {
		if filter.passes(f) {
			found = append(found, f)
		}
	})
	if err != nil {
		return err
	}
	slices.SortFunc(found, func(a, b flows.Flow) int {
		return cmp.Or(a.Source.Compare(b.Source), a.Destination.Compare(b.Destination))
	})
	if asJSON {
		return printJSON(cmd.OutOrStdout(), struct {
			Flows []flows.Flow `json:"flows"`
		}{found})
	}
	if len(found) == 0 && filter.IsValid() {
		cmd.PrintErrf("No container has a tracked connection from %s.\n", showEndpoint(filter.AddrPort))
		return nil
	}
	t := newTable("CONTAINER", "NAME", "NETWORK", "PROTOCOL", "SOURCE", "SEEN-AS", "DESTINATION", "DNAT-TO", "VERDICT")
	for _, f := range found {
		t.add(names.ShortID(f.ContainerID), f.Qualified(), f.Network, f.Protocol,
			showEndpoint(f.Source), showEndpoint(f.TranslatedSource), showEndpoint(f.Destination), dnatTarget(f), string(f.Verdict))
	}
	return t.print(cmd.OutOrStdout())
}

func dnatTarget(f flows.Flow) string {
	if f.TranslatedDestination == f.Destination {
		return ""
	}
	return showEndpoint(f.TranslatedDestination)
}

// flowEvent is one line of --follow. A "lost" event has no Flow.
type flowEvent struct {
	Time  time.Time `json:"time"`
	Event string    `json:"event"`
	*flows.Flow
}

func followFlows(cmd *cobra.Command, n *inventory.Snapshot, filter sourceFilter, asJSON bool) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// With nobody reading its output, a second signal must still end the process.
	context.AfterFunc(ctx, stop)

	var writeErr error
	emit := func(kind string, f *flows.Flow) {
		if writeErr != nil {
			return
		}
		if writeErr = printFlowEvent(cmd.OutOrStdout(), flowEvent{time.Now().UTC(), kind, f}, asJSON); writeErr != nil {
			stop()
		}
	}
	err := flows.Follow(ctx, n,
		func() { cmd.PrintErrln("Following new connections; press Ctrl-C to stop.") },
		func(f flows.Flow) {
			if filter.passes(f) {
				emit("flow", &f)
			}
		},
		func() { emit("lost", nil) })
	return errors.Join(err, writeErr)
}

func printFlowEvent(w io.Writer, e flowEvent, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(e)
	}
	line := "lost events: they came faster than they were read, so some connections are missing here"
	if f := e.Flow; f != nil {
		line = fmt.Sprintf("%s source=%s seen-as=%s destination=%s dnat-to=%s verdict=%s network=%q container=%q name=%q",
			f.Protocol, showEndpoint(f.Source), showEndpoint(f.TranslatedSource), showEndpoint(f.Destination),
			cmp.Or(dnatTarget(*f), "-"), f.Verdict, f.Network, f.ContainerID, f.Qualified())
	}
	_, err := fmt.Fprintln(w, e.Time.Format("2006-01-02T15:04:05.000Z"), line)
	return err
}
