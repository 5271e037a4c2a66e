package xtables

import (
	"net/netip"
	"slices"
	"strings"
)

// Chains holds a table's rules by chain. An empty chain has a nil entry.
type Chains map[string][]Rule

// Dump is what iptables-save printed.
type Dump struct {
	NAT, Mangle, Filter Chains
}

// Rule is the text of a rule after "-A CHAIN". It can be given back to restore.
type Rule string

// ParseDump reads the output of iptables-save.
func ParseDump(text string) *Dump {
	dump := &Dump{NAT: Chains{}, Mangle: Chains{}, Filter: Chains{}}
	var table Chains
	for line := range strings.SplitSeq(text, "\n") {
		switch {
		case line == "*nat":
			table = dump.NAT
		case line == "*mangle":
			table = dump.Mangle
		case line == "*filter":
			table = dump.Filter
		case line == "COMMIT":
			table = nil
		case table == nil:
		case strings.HasPrefix(line, ":"):
			name, _, _ := strings.Cut(line[1:], " ")
			table[name] = nil
		case strings.HasPrefix(line, "-A "):
			name, rule, _ := strings.Cut(line[len("-A "):], " ")
			table[name] = append(table[name], Rule(strings.TrimSpace(rule)))
		}
	}
	return dump
}

// Option is a flag and its value. Name starts with "!" if it is negated.
type Option struct {
	Name, Value string
}

// Options splits a rule. Quoted text is always a value, whatever it looks like.
func (r Rule) Options() []Option {
	var options []Option
	negation := ""
	for rest := string(r); rest != ""; {
		var word string
		var quoted bool
		word, quoted, rest = nextWord(rest)
		n := len(options)
		isComment := n > 0 && options[n-1] == Option{Name: "--comment"}
		switch {
		case !quoted && !isComment && word == "!":
			negation = "!"
		case !quoted && !isComment && strings.HasPrefix(word, "-"):
			options, negation = append(options, Option{Name: negation + word}), ""
		case n > 0 && options[n-1].Value == "":
			options[n-1].Value = word
		case n > 0:
			options[n-1].Value += " " + word
		}
	}
	return options
}

func nextWord(s string) (word string, quoted bool, rest string) {
	if !strings.HasPrefix(s, `"`) {
		word, rest, _ = strings.Cut(s, " ")
		return word, false, strings.TrimLeft(rest, " ")
	}
	var text strings.Builder
	i := 1
	for ; i < len(s) && s[i] != '"'; i++ {
		if s[i] == '\\' && i+1 < len(s) {
			i++
		}
		text.WriteByte(s[i])
	}
	return text.String(), true, strings.TrimLeft(s[min(i+1, len(s)):], " ")
}

// Value returns the value of the first option with one of the names.
func (r Rule) Value(names ...string) string {
	for _, o := range r.Options() {
		if slices.Contains(names, o.Name) {
			return o.Value
		}
	}
	return ""
}

// Target returns the chain or target that the rule jumps or goes to.
func (r Rule) Target() string {
	// Most rules end with it, and a big node has tens of thousands.
	if i := strings.LastIndexByte(string(r), ' '); i >= 2 && !strings.HasSuffix(string(r), `"`) {
		if flag := r[i-2 : i]; (flag == "-j" || flag == "-g") && (i == 2 || r[i-3] == ' ') {
			return string(r[i+1:])
		}
	}
	return r.Value("-j", "-g")
}

// Source returns the rule's -s, if that is a single address.
func (r Rule) Source() netip.Addr {
	if prefix := r.SourceRange(); prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return netip.Addr{}
}

// SourceRange returns the rule's -s, or the zero value.
func (r Rule) SourceRange() netip.Prefix {
	// iptables lists it first, so that the rest need not be split.
	source, first := strings.CutPrefix(string(r), "-s ")
	if source, _, _ = strings.Cut(source, " "); !first {
		source = r.Value("-s")
	}
	prefix, _ := netip.ParsePrefix(source)
	return prefix
}
