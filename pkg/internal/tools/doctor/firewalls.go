package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/tracer"
	"ip-masq/pkg/internal/tools/trace"
)

// allowance is some packets that a firewall must accept. Zero fields match all.
type allowance struct {
	// in and out are links' names, which may end in +.
	in, out             string
	source, destination netip.Prefix
	udpPort             uint16
	icmpv6              bool
	// replies narrows it to those, and published adds what a DNAT sends.
	replies, published bool
}

// wall is the place at which another program's firewall dropped a packet.
type wall struct {
	tracer.Rule
	hook   tracer.Stage
	family plan.Family
	// table is iptables' name for it. Command is set if it is iptables'.
	table    string
	isPolicy bool
}

// wallOf reports false if the rule is not known.
func wallOf(loss *trace.Loss) (wall, bool) {
	w := wall{hook: loss.Hook(), family: plan.FamilyOf(loss.Source.Addr())}
	rule := loss.Rule()
	if rule == nil {
		rule = tracer.LegacyCatchAll(w.family, w.hook)
	}
	if rule == nil {
		return w, false
	}
	w.Rule, w.table, w.isPolicy = *rule, rule.TableName(), rule.Handle == 0 && rule.Number == 0
	return w, true
}

func (w wall) isFirewalld() bool {
	ofZones := func(chain string) bool { return chain == "INPUT_ZONES" || chain == "FORWARD_ZONES" }
	return w.table == "firewalld" || slices.ContainsFunc(w.Trail, ofZones)
}

// isUFW goes by the chains of the user's rules, since ufw leaves others behind when it is disabled.
func (w wall) isUFW() bool {
	return slices.ContainsFunc(w.Trail, func(chain string) bool {
		return strings.HasPrefix(chain, "ufw-user-") || strings.HasPrefix(chain, "ufw6-user-")
	})
}

// admit returns the commands that accept some packets, now and after a reload, in the
// words of the firewall that dropped one. Every other rule holds as before.
func admit(loss *trace.Loss, allowances ...allowance) string {
	w, known := wallOf(loss)
	if !known {
		return w.listing()
	}
	return w.admit(allowances...)
}

func (w wall) admit(allowances ...allowance) string {
	var render func(allowance) []string
	switch {
	case !slices.Contains([]tracer.Stage{tracer.Input, tracer.Forward, tracer.Output}, w.hook):
		return w.listing()
	case w.isFirewalld():
		render = w.byFirewalld
	case w.isUFW():
		render = w.byUFW
	case w.Command != "":
		render = w.byIPTables
	default:
		render = w.byNFT
	}
	var lines []string
	for _, a := range allowances {
		lines = append(lines, render(a)...)
	}
	if lines == nil {
		return w.listing()
	}
	return joinLines(lines)
}

// joinLines has each line once, and the commands before the comments.
func joinLines(lines []string) string {
	var commands, comments []string
	for _, line := range lines {
		if strings.HasPrefix(line, "#") {
			comments = appendNew(comments, line)
		} else {
			commands = appendNew(commands, line)
		}
	}
	return strings.Join(append(commands, comments...), "\n")
}

// listing is the remedy where only the administrator can tell what to change.
func (w wall) listing() string {
	switch {
	case w.Table == "":
		return map[plan.Family]string{plan.IPv4: "iptables", plan.IPv6: "ip6tables"}[w.family] + "-legacy-save -c # the rule's counter grows with each trace"
	case w.Command != "":
		return fmt.Sprintf("%s -t %s -S %s", w.Command, w.table, words.Quote(w.Chain))
	}
	return "nft -a " + words.Quote("list chain "+w.Table+" "+w.Chain)
}

// byFirewalld changes both of its configurations, since a reload would undo what runtimes have added.
func (w wall) byFirewalld(a allowance) []string {
	var change string
	var notes []string
	switch {
	case w.hook == tracer.Input && a.udpPort != 0:
		rule := fmt.Sprintf("rule family=ipv4 source address=%s port port=%d protocol=udp accept", a.source, a.udpPort)
		change = w.zoneFlag() + "--add-rich-rule=" + words.Quote(rule)
	case w.hook != tracer.Forward || a.replies:
		return nil
	case a.source.IsValid():
		change = "--zone=trusted --add-source=" + a.source.String()
		notes = []string{"# that zone, which the firewall plugin uses too, also opens the node's own ports to them"}
	case a.in != "":
		change = "--zone=trusted --add-interface=" + a.in
	default:
		return nil
	}
	return append([]string{"firewall-cmd " + change, "firewall-cmd --permanent " + change}, notes...)
}

// zoneFlag names the zone whose chain the packet passed, or else none, for the default zone.
func (w wall) zoneFlag() string {
	for _, chain := range w.Trail {
		zone, found := strings.CutPrefix(strings.TrimPrefix(chain, "filter_"), "IN_")
		if found && w.Table != "" && !strings.HasPrefix(zone, "policy_") {
			return "--zone=" + words.Quote(zone) + " "
		}
	}
	return ""
}

// byUFW needs no rule for replies, which ufw accepts by itself.
func (w wall) byUFW(a allowance) []string {
	if a.replies || a.icmpv6 {
		return nil
	}
	command := clause{"ufw"}.when(w.hook == tracer.Forward, "route").when(strings.Contains(w.Chain, "-user-"), "prepend").
		when(true, "allow").when(w.hook == tracer.Output, "out").
		when(a.in != "", "in on", words.Quote(a.in)).when(a.out != "", "out on", words.Quote(a.out)).when(a.udpPort != 0, "proto udp").
		when(a.source.IsValid(), "from", a.source.String()).
		when(a.destination.IsValid(), "to", a.destination.String()).when(!a.destination.IsValid() && a.udpPort != 0, "to any").
		when(a.udpPort != 0, "port", fmt.Sprint(a.udpPort))
	return []string{command.String()}
}

const keepIt = "# to keep that, put the same where these rules are loaded at boot"

func (w wall) byIPTables(a allowance) []string {
	states := "RELATED,ESTABLISHED"
	if a.published {
		states += ",DNAT"
	}
	rule := clause{}.when(a.in != "", "-i", words.Quote(a.in)).when(a.out != "", "-o", words.Quote(a.out)).
		when(a.source.IsValid(), "-s", a.source.String()).when(a.destination.IsValid(), "-d", a.destination.String()).
		when(a.udpPort != 0, "-p udp --dport", fmt.Sprint(a.udpPort)).when(a.icmpv6, "-p ipv6-icmp").
		when(a.replies, "-m conntrack --ctstate", states).when(true, "-j ACCEPT").String()
	place, savedLine, before := "-A "+words.Quote(w.Chain), ":"+w.Chain+" DROP", "COMMIT"
	if !w.isPolicy {
		place = fmt.Sprintf("-I %s %d", words.Quote(w.Chain), w.Number)
		savedLine = "-A " + w.Chain + " " + w.Text
		before = savedLine
	}
	lasting := keepIt
	files := map[plan.Family][]string{
		plan.IPv4: {"/etc/iptables/rules.v4", "/etc/sysconfig/iptables"},
		plan.IPv6: {"/etc/iptables/rules.v6", "/etc/sysconfig/ip6tables"},
	}
	for _, path := range files[w.family] {
		_, saved, _ := strings.Cut(readSaved(path), "*"+w.table+"\n")
		saved, _, _ = strings.Cut(saved, "\nCOMMIT")
		lines := strings.Split(saved, "\n")
		savesPolicy := w.isPolicy && slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, savedLine) })
		if savesPolicy || slices.Contains(lines, savedLine) {
			insertion := fmt.Sprintf("/^%s$/i -A %s %s", literally(before), w.Chain, rule)
			lasting = fmt.Sprintf(`sed -i -e '/^\*%s$/,/^COMMIT$/{' -e %s -e '}' %s`, w.table, words.Quote(insertion), path)
		}
	}
	return []string{fmt.Sprintf("%s -t %s %s %s", w.Command, w.table, place, rule), lasting}
}

// literally escapes a text for one of sed's patterns.
func literally(text string) string {
	return strings.NewReplacer(`\`, `\\`, `/`, `\/`, `.`, `\.`, `*`, `\*`, `[`, `\[`, `^`, `\^`, `$`, `\$`).Replace(text)
}

func (w wall) byNFT(a allowance) (lines []string) {
	ip := map[plan.Family]string{plan.IPv4: "ip", plan.IPv6: "ip6"}[w.family]
	link := func(name string) string { return `"` + strings.Replace(name, "+", "*", 1) + `"` }
	match := clause{}.when(a.in != "", "iifname", link(a.in)).when(a.out != "", "oifname", link(a.out)).
		when(a.source.IsValid(), ip, "saddr", a.source.String()).when(a.destination.IsValid(), ip, "daddr", a.destination.String()).
		when(a.udpPort != 0, "udp dport", fmt.Sprint(a.udpPort)).when(a.icmpv6, "meta l4proto ipv6-icmp")
	verdicts := []string{"accept"}
	if a.replies {
		verdicts = []string{"ct state established,related accept"}
	}
	if a.published {
		verdicts = append(verdicts, "ct status dnat accept")
	}
	place := fmt.Sprintf("add rule %s %s", w.Table, w.Chain)
	if !w.isPolicy {
		place = fmt.Sprintf("insert rule %s %s position %d", w.Table, w.Chain, w.Handle)
	}
	file := w.savedFile()
	for _, verdict := range verdicts {
		command := words.Quote(fmt.Sprint(place, " ", match, " ", verdict))
		lasting := keepIt
		switch {
		case file != "" && w.isPolicy:
			lasting = `printf '\n%s\n' ` + command + " >>" + words.Quote(file)
		case file != "":
			// A file has no handles by which to name the place.
			lasting = fmt.Sprintf("# to keep that, put the same before the rule that drops, in chain %s of %s", w.Chain, file)
		}
		lines = append(lines, "nft "+command, lasting)
	}
	return lines
}

// savedFile returns the file from which nft loads the chain at boot, or "".
func (w wall) savedFile() string {
	for _, path := range savedRulePaths() {
		_, table, _ := strings.Cut("\n"+readSaved(path), "\ntable "+w.Table+" {")
		table, _, _ = strings.Cut(table, "\ntable ")
		_, chain, found := strings.Cut(table, "chain "+w.Chain+" {")
		chain, _, _ = strings.Cut(chain, "chain ")
		if found && (!w.isPolicy || strings.Contains(chain, "policy drop")) {
			return path
		}
	}
	return ""
}

// clause is the words of a command.
type clause []string

func (c clause) when(holds bool, more ...string) clause {
	if holds {
		return append(c, more...)
	}
	return c
}

func (c clause) String() string { return strings.Join(c, " ") }
