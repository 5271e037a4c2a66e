package cli

import (
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

func init() { register(newTraceCommand) }

type traceReport struct {
	*trace.Story
	Protocol string `json:"protocol"`
}

func newTraceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace CONTAINER DEST[:PORT]",
		Short: "Send one packet through the node's real rules, and show what they did",
		Long: `Send the first packet of a connection from the container's namespace, follow it
through the node's rules, and drop it just before it leaves or is delivered. Then do
the same with its reply. No rule and no conntrack entry is left behind.

CONTAINER is an ID or the start of one, a pod's or job's name, or an address.
DEST is the address that the container would dial, a Service's too, or a name in
hosts that it has looked up. PORT is 80 if none is given.

The exit status is 1 if the node loses the packet or its reply, or if explain
says otherwise.`,
		Example: `  ip-masq trace web 192.0.2.7:443
  ip-masq trace billing/api-0 10.96.0.10:53 --protocol udp`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeContainer,
	}
	protocol := cmd.Flags().StringP("protocol", "p", "tcp", "`name` of the protocol: tcp, udp, sctp or icmp")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("protocol", cobra.FixedCompletions([]string{"tcp", "udp", "sctp", "icmp"}, cobra.ShellCompDirectiveNoFileComp)))
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		report := traceReport{Protocol: strings.ToLower(*protocol)}
		flow, err := flowToTrace(report.Protocol, args[1])
		if err != nil {
			return err
		}
		if err := needNetAdmin(cmd); err != nil {
			return err
		}
		node, err := inventory.Read(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
		if err != nil {
			return err
		}
		standsIn, err := addressHost(node, args[0], &flow)
		if err != nil {
			return err
		}
		if standsIn {
			return fmt.Errorf("the container has not looked %s up, so it has no address to trace; explain needs none", flow.Host)
		}
		// From here on only what the kernel was told counts.
		flow.Host = ""
		if report.Story, err = trace.Run(node, args[0], flow); err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(cmd.OutOrStdout(), report)
		} else {
			printStory(cmd.OutOrStdout(), report)
		}
		if err == nil && !report.Agrees {
			return errFaultFound
		}
		return err
	}
	return cmd
}

func flowToTrace(protocol, destination string) (policy.Flow, error) {
	const usualPort = 80
	flow, err := (&explainOptions{protocol: protocol, mark: "0"}).flow(destination)
	switch {
	case err != nil:
		return flow, err
	case flow.Destination.IsMulticast() || flow.Destination.IsUnspecified() || flow.Destination.IsLoopback():
		return flow, usageErrorf("invalid DEST %q; give the address of one other host", destination)
	case flow.Protocol == 0:
		flow.Port = 0
	case flow.Port == 0:
		flow.Port = usualPort
	}
	return flow, nil
}

func printStory(w io.Writer, s traceReport) {
	paint := colorsFor(w)
	row := func(label, text string) { fmt.Fprintf(w, "%-10s%s\n", label+":", text) }
	who := names.ShortID(s.ContainerID)
	if name := s.Qualified(); name != "" {
		who = name + " (" + who + ")"
	}
	row("From", safe(fmt.Sprintf("%s, %s from %s to %s", who, s.Protocol, s.Source, showEndpoint(netip.AddrPortFrom(s.SentTo, s.SentToPort)))))
	if s.DNATed() {
		text := "to " + showEndpoint(netip.AddrPortFrom(s.Destination, s.Port))
		if s.DNATRule != nil {
			text += ", by " + s.DNATRule.String()
		}
		row("DNAT", safe(text))
	}
	if s.Rule != nil {
		row("Rule", safe(s.Rule.String()))
	}
	switch s.Outcome {
	case trace.Dropped:
		row("Outcome", paint.red("dropped"))
	case trace.Local:
		row("Seen as", paint.bold(s.SeenAs.String())+", by the node itself")
	case trace.Left:
		seenAs, outBy := s.SeenAs.String(), s.OutInterface
		if s.GatewayNode.IsValid() {
			outBy += fmt.Sprintf(", to the gateway %s on %s", s.Expected.Gateway, s.GatewayNode)
		}
		if s.GatewayPool.IsPlural() {
			seenAs = describePooled(s.SeenAs, s.GatewayPool)
		} else if !s.SeenAs.IsValid() {
			seenAs = "the address of that gateway's outgoing interface"
		}
		row("Seen as", paint.bold(seenAs))
		row("Out by", safe(outBy))
	}
	switch r := s.Reply; {
	case r == nil:
	case r.Outcome == trace.Returns:
		row("Reply", "would reach the container")
	case r.Outcome == trace.Lost:
		row("Reply", paint.red("lost")+": "+safe(r.Reason))
	default:
		row("Reply", "not followed: "+safe(r.Reason))
	}
	expected := safe(fmt.Sprintf("%s, as %s", s.Expected.Verdict, describeCause(s.Expected)))
	switch {
	case s.HasDueSource:
		row("Explain", paint.green("agrees")+": "+expected)
	case s.Outcome != trace.Dropped:
		row("Explain", paint.red("differs")+": "+expected)
		row("Expected", safe(describeSource(s.Expected, s.OutInterface)))
	}
	if !s.HasDueSource && s.Expected.Late && s.Outcome == trace.Left && s.SeenAs != s.Source {
		row("Note", paint.yellow("no setting names this connection, so other programs' NAT rules go first"))
	}
	for _, note := range s.Notes {
		row("Note", paint.yellow(safe(note)))
	}
}
