package cli

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/policy"
)

func init() { register(newExplainCommand) }

type explainOptions struct {
	protocol, mark, outInterface, conflist string
	dnat, nomad                            bool
	args                                   []string
	labels                                 labelFlags
}

func newExplainCommand() *cobra.Command {
	var o explainOptions
	cmd := &cobra.Command{
		Use:   "explain CONTAINER DEST[:PORT]",
		Short: "Show what happens to a connection, and which setting decides",
		Long: `Show the source address that a destination would see, and the setting, file and
line that decide it. Nothing is sent.

CONTAINER is an ID or the start of one, a name as list shows it, or an address.
DEST is an address or a name in hosts; for a Service or a host port, give the one after DNAT.
With --conflist or --nomad no container is needed: CONTAINER is the address
that it would have.

The exit status is 1 if the kernel's rules differ from the container's record.`,
		Example: `  ip-masq explain web 192.0.2.7:443
  ip-masq explain billing/api-0 '[2001:db8::7]:53' --protocol udp

  # Try a configuration before it is in use
  ip-masq explain --conflist pods.conflist --arg K8S_POD_NAMESPACE=billing 10.244.1.5 10.240.0.9
  ip-masq explain --conflist pods.conflist --namespace-label team=billing 10.244.1.5 10.240.0.9
  ip-masq explain --nomad --arg NOMAD_NAMESPACE=billing 172.26.64.5 10.240.0.9`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeContainer,
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.protocol, "protocol", "p", "tcp", "`name` of the protocol: tcp, udp, sctp or icmp")
	flags.StringVar(&o.mark, "mark", "0", "the packet's `mark`")
	flags.BoolVar(&o.dnat, "dnat", false, "the connection was DNATed to DEST")
	flags.StringVar(&o.outInterface, "out-interface", "", "`name` of the interface that it leaves by, instead of the route's")
	flags.StringVar(&o.conflist, "conflist", "", "go by this `file` and the policy files that it names, not by a running container")
	flags.BoolVar(&o.nomad, "nomad", false, "go by the policy files as the wrapper for Nomad's bridge mode reads them")
	cmd.MarkFlagsMutuallyExclusive("conflist", "nomad")
	flags.StringArrayVar(&o.args, "arg", nil, "with --conflist or --nomad, one `KEY=VALUE` of the container's CNI_ARGS")
	o.labels = addLabelFlags(flags)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("protocol", cobra.FixedCompletions([]string{"tcp", "udp", "sctp", "icmp"}, cobra.ShellCompDirectiveNoFileComp)))
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		o.protocol = strings.ToLower(o.protocol)
		answer, err := o.answer(cmd, args[0], args[1])
		if err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(cmd.OutOrStdout(), struct {
				*explain.Answer
				Protocol string `json:"protocol"`
			}{answer, o.protocol})
		} else {
			err = printAnswer(cmd.OutOrStdout(), answer, o.protocol)
		}
		if err == nil && len(answer.Drift) > 0 {
			return errFaultFound
		}
		return err
	}
	return cmd
}

func (o *explainOptions) answer(cmd *cobra.Command, container, destination string) (*explain.Answer, error) {
	flow, err := o.flow(destination)
	switch {
	case err != nil:
		return nil, err
	case o.conflist != "" || o.nomad:
		return o.whatIf(dataDir(cmd), container, flow)
	case len(o.args) > 0:
		return nil, usageErrorf("--arg needs --conflist or --nomad: a running container has its own CNI_ARGS")
	case o.labels.given():
		return nil, usageErrorf("labels need --conflist: a running pod has its own")
	}
	node, err := inventory.Read(dataDir(cmd), stderrLogger(cmd, slog.LevelWarn))
	if err != nil {
		return nil, err
	}
	standsIn, err := addressHost(node, container, &flow)
	if err != nil {
		return nil, err
	}
	answer, err := explain.Running(node, container, flow)
	if err == nil && standsIn {
		answer.Notes = append(answer.Notes, standInNote(flow.Host, flow.Destination))
	}
	return answer, err
}

func (o *explainOptions) flow(destination string) (policy.Flow, error) {
	flow, err := parseDestination(destination)
	if err != nil {
		return policy.Flow{}, err
	}
	flow.DNATed, flow.OutInterface = o.dnat, o.outInterface
	if flow.Mark, err = config.ParseMark(o.mark); err != nil {
		return flow, usageErrorf("invalid --mark %q; %w", o.mark, err)
	}
	// The decision treats alike all protocols that have no ports.
	if flow.Protocol, err = config.ParseProtocol(o.protocol); err != nil && o.protocol != "icmp" {
		return flow, usageErrorf("invalid --protocol %q; use tcp, udp, sctp or icmp", o.protocol)
	}
	return flow, nil
}

func (o *explainOptions) whatIf(dataDir, container string, flow policy.Flow) (*explain.Answer, error) {
	own, err := netip.ParsePrefix(container)
	if addr, addrErr := netip.ParseAddr(container); addrErr == nil {
		own, err = netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	if flow.Host != "" {
		flow.Destination = explain.StandIn(own.Addr())
	}
	if err != nil || own.Addr().Is4() != flow.Destination.Is4() {
		return nil, usageErrorf("invalid CONTAINER %q; with --conflist or --nomad, give an address in the family of %s", container, flow.Destination)
	}
	for _, arg := range o.args {
		if !strings.Contains(arg, "=") {
			return nil, usageErrorf("invalid --arg %q; use KEY=VALUE", arg)
		}
	}
	c, err := config.Call{}.Container(strings.Join(o.args, ";"))
	if err != nil {
		return nil, err
	}
	if err := o.labels.describe(&c); err != nil {
		return nil, err
	}
	var unreadable error
	c.Ranges, unreadable = revisions.Open(dataDir).TodaysRanges()
	network, err := o.network()
	if err != nil {
		return nil, err
	}
	if flow.Host != "" && network.Settings.Hosts().Match(flow.Host) == "" {
		return nil, usageError{explain.Unlisted(flow.Host)}
	}
	answer, err := explain.WhatIf(network, facts.Store{Dir: dataDir}.Network(network.Name), own, c, flow)
	if err == nil && flow.Host != "" {
		answer.Notes = append(answer.Notes, standInNote(flow.Host, flow.Destination))
	}
	if err == nil && unreadable != nil && network.Settings.NamesCluster {
		answer.Notes = append(answer.Notes, unreadable.Error())
	}
	return answer, err
}

func (o *explainOptions) network() (*conflist.Loaded, error) {
	if o.nomad {
		return conflist.LoadNomadBridge()
	}
	file, err := config.ReadFile(o.conflist)
	if err != nil {
		return nil, err
	}
	return conflist.Load(file)
}

// parseEndpoint reads ADDR or ADDR:PORT. The port is 0 if none is given.
func parseEndpoint(text string) (netip.AddrPort, error) {
	end, err := netip.ParseAddrPort(text)
	if addr, addrErr := netip.ParseAddr(strings.Trim(text, "[]")); addrErr == nil {
		end, err = netip.AddrPortFrom(addr, 0), nil
	}
	if err != nil {
		return end, usageErrorf("invalid address %q; use 192.0.2.7, 192.0.2.7:443 or [2001:db8::7]:443: names are not looked up", text)
	}
	// Servers with one socket for both families log IPv4 clients as ::ffff:a.b.c.d.
	return netip.AddrPortFrom(end.Addr().Unmap().WithZone(""), end.Port()), nil
}

func showEndpoint(end netip.AddrPort) string {
	if end.Port() == 0 {
		return end.Addr().String()
	}
	return end.String()
}

func printAnswer(w io.Writer, a *explain.Answer, protocol string) error {
	var out strings.Builder
	paint := colorsFor(w)
	plain := func(s string) string { return s }
	row := func(label, text string, color func(string) string) {
		fmt.Fprintf(&out, "%-12s%s\n", label+":", color(safe(text)))
	}
	if a.ContainerID != "" {
		who := names.ShortID(a.ContainerID)
		if name := a.Qualified(); name != "" {
			who = name + " (" + who + ")"
		}
		row("Container", fmt.Sprintf("%s, %s on network %s", who, a.IfName, a.Network), plain)
	}
	if w := a.Workload; w != nil {
		why := cmp.Or(strings.Join(w.Reasons, "; "), "it takes every container")
		row("Workload", fmt.Sprintf("workloads[%d] (%s): %s", w.Index, config.Place(w.Origin), why), plain)
	}
	connection := fmt.Sprintf("%s from %s to %s", protocol, a.Source, showEndpoint(netip.AddrPortFrom(a.Destination, a.Port)))
	if a.Interface != "" {
		connection += ", out by " + a.Interface
	}
	row("Connection", connection, plain)
	row("Verdict", string(a.Verdict), paint.bold)
	row("Seen as", describeSource(a.Outcome, a.Interface), plain)
	row("Because", describeCause(a.Outcome), plain)
	for _, node := range a.Nodes {
		source := "its outgoing interface's address"
		if node.To.IsValid() || node.Pool.IsPlural() {
			source = describePooled(node.To, node.Pool)
		}
		state := string(node.State)
		if node.Cordoned {
			state += ", cordoned"
		}
		row("Gateway", fmt.Sprintf("%s, as %s: %s", node.Address, source, state), plain)
	}
	if o := a.Otherwise; o != nil {
		row("Otherwise", fmt.Sprintf("%s, if no other rule takes it", o.Verdict), paint.bold)
		row("Seen as", describeSource(*o, a.Interface), plain)
		row("Because", describeCause(*o), plain)
	}
	if a.Late {
		row("Unless", "another program's NAT rule takes it first; ip-masq doctor lists those", plain)
	}
	for _, note := range a.Notes {
		row("Note", note, paint.yellow)
	}
	if len(a.Drift) > 0 {
		row("Drift", "the kernel's rules differ, so this may not hold: "+words.Summary(a.Drift), paint.red)
		row("Remedy", "ip-masq sync", plain)
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func describeSource(a explain.Outcome, outInterface string) string {
	var text string
	switch a.Verdict {
	case policy.Keep:
		text = a.SeenAs.String() + ", the container's own address"
	case policy.Yield:
		text = "whatever the node's other rules make of it"
	case policy.FixedSource:
		text = describePooled(a.SeenAs, a.Pool)
	case policy.Gateway:
		if text = "an address of the gateway " + a.Gateway; a.SeenAs.IsValid() {
			text = a.SeenAs.String() + ", " + text
		}
	case policy.Masquerade:
		if text = "the address of " + cmp.Or(outInterface, "the outgoing interface"); a.SeenAs.IsValid() {
			text = a.SeenAs.String() + ", " + text
		}
	}
	for i, r := range a.Ports {
		if i == 0 {
			text += ", from a port in "
		} else {
			text += " or "
		}
		text += fmt.Sprintf("%d-%d", r.First, r.Last)
	}
	return text
}

// describePooled is for a fixed source, which is zero where only its pool is known.
func describePooled(source netip.Addr, pool policy.Pool) string {
	switch {
	case !pool.IsPlural():
		return source.String()
	case pool.Rotates:
		return fmt.Sprintf("the next address of the pool (%s)", pool)
	case source.IsValid():
		return fmt.Sprintf("%s, of the pool (%s)", source, pool)
	}
	return fmt.Sprintf("an address of the pool (%s)", pool)
}

func describeCause(a explain.Outcome) string {
	text := a.Setting
	switch {
	case a.Layer == policy.BuiltInLayer && a.Setting == "cluster range":
		text = a.Range.String() + " is the cluster range, by the container's routes"
	case a.Setting == "IPsec":
		text = "an IPsec policy of the node covers the connection"
	case a.Setting == "kubernetes-pods":
		text = a.Range.String() + " is a Node's pod range"
	case a.Setting == "rootless":
		text = "the only way out is a user-space network stack, which cannot answer the container's own address"
	case a.Setting == "masquerade" && a.Auto:
		text = "no list holds the destination, and masquerade is auto"
	case a.Layer == policy.BuiltInLayer:
		text = fmt.Sprintf("%s is link-local, and %s is false", a.Range, a.Setting)
	case a.Range.IsValid():
		text = fmt.Sprintf("%s has %s", a.Setting, a.Range)
	case a.Setting == "masquerade":
		text = fmt.Sprintf("no list holds the destination, and masquerade is %t", a.Verdict != policy.Yield)
	case a.Host != "":
		text = "an snat entry's hosts has " + a.Host
	case a.Setting == "snat":
		text = "an snat entry matches"
	case a.Setting == "masqueradeInterfaces":
		text = "masqueradeInterfaces does not name the outgoing interface"
	case a.Setting == "enableIPv6":
		text = "enableIPv6 is false"
	case a.Setting == "yieldMark":
		text = "the packet has a bit of yieldMark"
	}
	var where []string
	if a.Layer != "" {
		where = append(where, string(a.Layer)+" layer")
	}
	if a.File != "" && a.Layer != policy.RequestLayer {
		where = append(where, config.Place(a.Origin))
	}
	if len(where) > 0 {
		text += " (" + strings.Join(where, ", ") + ")"
	}
	return text
}

func completeContainer(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	var offers []string
	// A shell has nowhere to show an error.
	if node, err := inventory.Read(dataDir(cmd), slog.New(slog.DiscardHandler)); err == nil && len(args) == 0 {
		for _, r := range node.Live {
			// Some shells expand what they are offered, and tenants choose names.
			for _, word := range []string{inventory.IdentityOf(r).Qualified(), names.ShortID(r.ContainerID)} {
				if word != "" && strings.Trim(strings.ToLower(word), "abcdefghijklmnopqrstuvwxyz0123456789_./-") == "" {
					offers = append(offers, word)
				}
			}
		}
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}
