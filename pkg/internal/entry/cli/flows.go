package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/tools/flows"
)

func init() { register(newFlowsCommand) }

const eventTime = "2006-01-02T15:04:05.000Z"

func newFlowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [ADDR[:PORT] | CONTAINER]",
		Short: "Show which container is behind each connection",
		Long: `Show the connections that containers have opened, and the source that each far
end sees. ADDR:PORT picks those with that source, before or after translation.
CONTAINER is an ID or the start of one, or a name as list shows it.

The kernel forgets a connection soon after it ends. To look further back, set
flowLog, keep "ip-masq sync --watch" running, and use --since.`,
		Example: `  # Who was that in the server's log?
  ip-masq flows --since 1h 192.0.2.1:40123

  # What is this pod connecting to?
  ip-masq flows --follow billing/api-0`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeContainer,
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "print each new connection, until interrupted")
	age := cmd.Flags().Duration("since", 0, "also search the flow log, as far back as this `duration`, such as 90m or 48h")
	cmd.MarkFlagsMutuallyExclusive("follow", "since")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		query, err := parseFlowQuery(args)
		if err != nil {
			return err
		}
		var since time.Time
		if *age > 0 {
			since = time.Now().Add(-*age)
		} else if cmd.Flags().Changed("since") {
			return usageErrorf("invalid --since %s; use a time above zero, such as 90m or 48h", *age)
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		n, err := inventory.Read(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
		if err != nil {
			return err
		}
		if *follow {
			return followFlows(cmd, n, query, *asJSON)
		}
		return listFlows(cmd, n, query, since, *asJSON)
	}
	return cmd
}

func parseFlowQuery(args []string) (flows.Query, error) {
	if len(args) == 0 {
		return flows.Query{}, nil
	}
	source, err := parseEndpoint(args[0])
	// A mistyped address must not pass for a container that has no connections.
	dotted := strings.Contains(args[0], ".") && strings.Trim(args[0], "0123456789./") == ""
	if err == nil || args[0] == "" || dotted || strings.Contains(args[0], ":") {
		return flows.Query{Source: source}, err
	}
	return flows.Query{Container: args[0]}, nil
}

func unknownContainer(n *inventory.Snapshot, query flows.Query) error {
	if _, fit := inventory.Closest(n.Records, query.Container); query.Container == "" || fit != inventory.NoFit {
		return nil
	}
	return usageErrorf("invalid address %q, and no container has that ID or name; see ip-masq list, or use --since for one that has gone", query.Container)
}

func listFlows(cmd *cobra.Command, n *inventory.Snapshot, query flows.Query, since time.Time, asJSON bool) error {
	if err := unknownContainer(n, query); err != nil && since.IsZero() {
		return err
	}
	result, err := flows.Search(n, query, since)
	if err != nil {
		return err
	}
	if asJSON {
		return printJSON(cmd.OutOrStdout(), result)
	}
	for _, gap := range result.Gaps {
		result.Warnings = append(result.Warnings, describeGap(gap))
	}
	for _, warning := range result.Warnings {
		cmd.PrintErrln(colorsFor(cmd.ErrOrStderr()).yellow("warning:"), safe(warning))
	}
	if len(result.Flows) == 0 && query.Source.IsValid() {
		known := "tracked"
		if !since.IsZero() {
			known = "tracked or logged"
		}
		cmd.PrintErrf("No container has a %s connection from %s.\n", known, showEndpoint(query.Source))
		return nil
	}
	if err := printFlows(cmd.OutOrStdout(), result.Flows, !since.IsZero()); err != nil {
		return err
	}
	printSenders(cmd.OutOrStdout(), result.Flows, since)
	return nil
}

// printSenders tells where to go on from a gateway, which knows nodes and not containers.
func printSenders(w io.Writer, found []flows.Found, since time.Time) {
	const few = 5
	sent := slices.DeleteFunc(slices.Clone(found), func(f flows.Found) bool { return f.Passage == nil || !f.Sender.IsValid() })
	for _, f := range sent[:min(len(sent), few)] {
		ask := f.Ask
		if f.Ended {
			ask += " --since " + (time.Since(since).Truncate(time.Minute) + time.Minute).String()
		}
		fmt.Fprintf(w, "The node %s sent %s; to name the container, run there: %s\n", f.Sender, showEndpoint(f.TranslatedSource), safe(ask))
	}
	if len(sent) > few {
		fmt.Fprintln(w, "To get that command for another connection, give its SEEN-AS address and port as the argument, or use --json.")
	}
}

func printFlows(w io.Writer, found []flows.Found, withLog bool) error {
	header := []string{"CONTAINER", "NAME", "NETWORK", "PROTOCOL", "SOURCE", "SEEN-AS", "DESTINATION", "DNAT-TO", "VERDICT"}
	withHosts := slices.ContainsFunc(found, func(f flows.Found) bool { return f.Host != "" })
	if withLog {
		header = append(header, "OPENED", "STATE")
	}
	columns := len(header)
	if withHosts {
		header = append(header, "HOST")
	}
	t := newTable(header...)
	for _, f := range found {
		var opened string
		if !f.Time.IsZero() {
			opened = f.Time.UTC().Format(eventTime)
		}
		state := "tracked"
		if f.Ended {
			state = "ended"
		}
		if f.Uncertain {
			state += ",owner-uncertain"
		}
		row := []string{
			names.ShortID(f.ContainerID), f.Qualified(), f.Network, f.Protocol, showEndpoint(f.Source), showEndpoint(f.TranslatedSource),
			showEndpoint(f.Destination), dnatTarget(f.Flow), string(f.Verdict), opened, state,
		}
		if f.Passage != nil && f.Sender.IsValid() {
			row[1] = "node " + f.Sender.String()
		}
		t.add(append(row[:columns], f.Host)[:len(header)]...)
	}
	return t.print(w)
}

func describeGap(e flows.Event) string {
	text := "connections may be missing"
	if e.Lines > 0 {
		text = "the log lacks at least " + counted(e.Lines, "connection", "connections")
	}
	if !e.Since.IsZero() {
		text += " from " + e.Since.UTC().Format(eventTime)
	}
	return fmt.Sprintf("%s up to %s: %s", text, e.Time.UTC().Format(eventTime), e.Reason)
}

func dnatTarget(f flows.Flow) string {
	if f.TranslatedDestination == f.Destination {
		return ""
	}
	return showEndpoint(f.TranslatedDestination)
}

func followFlows(cmd *cobra.Command, n *inventory.Snapshot, query flows.Query, asJSON bool) error {
	if err := unknownContainer(n, query); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// With nobody reading its output, a second signal must still end the process.
	context.AfterFunc(ctx, stop)

	var writeErr error
	loosest := query.Loosest(n)
	ready := func() { cmd.PrintErrln("Following new connections; press Ctrl-C to stop.") }
	err := flows.Follow(ctx, n, ready, func(e flows.Event) {
		if writeErr != nil || e.Flow != nil && query.Fit(e.Flow) < loosest {
			return
		}
		if writeErr = printFlowEvent(cmd.OutOrStdout(), e, asJSON); writeErr != nil {
			stop()
		}
	})
	return errors.Join(err, writeErr)
}

func printFlowEvent(w io.Writer, e flows.Event, asJSON bool) error {
	if asJSON {
		e.Gap = nil // here a lost line is promised to have no other fields
		return json.NewEncoder(w).Encode(e)
	}
	line := "lost events: they came faster than they were read, so some connections are missing here"
	if f := e.Flow; f != nil {
		line = fmt.Sprintf("%s source=%s seen-as=%s destination=%s dnat-to=%s verdict=%s network=%q container=%q name=%q",
			f.Protocol, showEndpoint(f.Source), showEndpoint(f.TranslatedSource), showEndpoint(f.Destination),
			cmp.Or(dnatTarget(*f), "-"), f.Verdict, f.Network, f.ContainerID, f.Qualified())
		if f.Host != "" {
			line += fmt.Sprintf(" host=%q", f.Host)
		}
		if f.Passage != nil {
			line += fmt.Sprintf(" gateway=%q", f.Gateway)
		}
		if f.Passage != nil && f.Sender.IsValid() {
			line += fmt.Sprintf(" sender=%s ask=%q", f.Sender, f.Ask)
		}
		if f.Uncertain {
			line += " uncertain=true"
		}
	}
	_, err := fmt.Fprintln(w, e.Time.Format(eventTime), line)
	return err
}
