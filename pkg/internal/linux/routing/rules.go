package routing

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// Rule is a routing rule of ours. Within a Level the order must not matter.
type Rule struct {
	Level Level
	Match
	// Table is 0 for a rule that skips the rest of ours.
	Table uint32
}

// Match is what a routing rule applies to. Zero fields match all.
type Match struct {
	IPv6       bool
	In         string
	From, To   netip.Prefix
	Mark, Mask uint32
	Protocol   uint8
	// FirstPort and LastPort are the destination's.
	FirstPort, LastPort uint16
}

// Level orders our rules, which have consecutive priorities.
type Level uint32

const (
	// Closing is for what may not be routed at all.
	Closing Level = iota
	// Arriving is for what has come by a path.
	Arriving
	// Leaving is for what is to go by one.
	Leaving
	// last has the rule that does nothing, to which others skip.
	last
	levels
)

// Listed is a rule as the kernel has it.
type Listed struct {
	Priority uint32
	Match
	table, target    uint32
	action, protocol uint8
}

func (r Listed) String() string {
	family := "IPv4"
	if r.IPv6 {
		family = "IPv6"
	}
	text := fmt.Sprintf("the %s routing rule %d", family, r.Priority)
	if r.action == unix.FR_ACT_TO_TBL {
		text += fmt.Sprint(" to table ", r.table)
	}
	return text
}

func (r Listed) isOurs() bool {
	if r.protocol != protocol {
		return false
	}
	const formerFirst, formerLast = 102, 104 // release 0.2.0's priorities
	switch {
	case r.action == unix.FR_ACT_TO_TBL && isOurTable(r.table), r.action == unix.FR_ACT_NOP:
		return true
	case r.action == unix.FR_ACT_GOTO:
		return r.In != "" && r.Mask != 0
	}
	return r.In != "" && r.Priority >= formerFirst && r.Priority <= formerLast && (r.table == 0 || r.table == unix.RT_TABLE_MAIN)
}

// ruleHeaderSize is that of struct fib_rule_hdr.
const ruleHeaderSize = 12

func (r Listed) encode() (header []byte, rest attrs) {
	header = make([]byte, ruleHeaderSize)
	header[0], header[7] = familyOf(Everywhere(r.IPv6).Addr()), r.action
	rest = putNumber(nil, unix.FRA_PRIORITY, r.Priority).Put(unix.FRA_PROTOCOL, []byte{r.protocol})
	if r.To.IsValid() {
		header[1], rest = uint8(r.To.Bits()), rest.Put(unix.FRA_DST, r.To.Addr().AsSlice())
	}
	if r.From.IsValid() {
		header[2], rest = uint8(r.From.Bits()), rest.Put(unix.FRA_SRC, r.From.Addr().AsSlice())
	}
	if r.In != "" {
		rest = rest.PutText(unix.FRA_IIFNAME, r.In)
	}
	if r.Mask != 0 {
		rest = putNumber(putNumber(rest, unix.FRA_FWMARK, r.Mark), unix.FRA_FWMASK, r.Mask)
	}
	if r.Protocol != 0 {
		rest = rest.Put(unix.FRA_IP_PROTO, []byte{r.Protocol})
	}
	if r.FirstPort != 0 {
		rest = rest.Put(unix.FRA_DPORT_RANGE, binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(nil, r.FirstPort), r.LastPort))
	}
	if r.table != 0 {
		rest = putNumber(rest, unix.FRA_TABLE, r.table)
	}
	if r.target != 0 {
		rest = putNumber(rest, unix.FRA_GOTO, r.target)
	}
	return header, rest
}

func decodeRule(m []byte) Listed {
	rest := attrs(m[ruleHeaderSize:])
	octet := func(kind uint16) uint8 { return append(slices.Clip(rest.Get(kind)), 0)[0] }
	r := Listed{
		Priority: number(rest.Get(unix.FRA_PRIORITY)), table: number(rest.Get(unix.FRA_TABLE)), target: number(rest.Get(unix.FRA_GOTO)),
		action: m[7], protocol: octet(unix.FRA_PROTOCOL),
		Match: Match{
			IPv6: m[0] == unix.AF_INET6, In: rest.Get(unix.FRA_IIFNAME).Text(), Protocol: octet(unix.FRA_IP_PROTO),
			Mark: number(rest.Get(unix.FRA_FWMARK)), Mask: number(rest.Get(unix.FRA_FWMASK)),
		},
	}
	if m[1] > 0 {
		r.To = netip.PrefixFrom(address(rest.Get(unix.FRA_DST)), int(m[1]))
	}
	if m[2] > 0 {
		r.From = netip.PrefixFrom(address(rest.Get(unix.FRA_SRC)), int(m[2]))
	}
	if ports := rest.Get(unix.FRA_DPORT_RANGE); len(ports) == 4 {
		r.FirstPort, r.LastPort = binary.NativeEndian.Uint16(ports), binary.NativeEndian.Uint16(ports[2:])
	}
	return r
}

// Rules lists the node's routing rules in their order: ours, and the others.
func Rules() (ours, others []Listed, err error) {
	s, err := open()
	if err != nil {
		return nil, nil, err
	}
	defer s.Close()
	return s.rules()
}

func (s socket) rules() (ours, others []Listed, err error) {
	replies, err := s.ask(unix.RTM_GETRULE, unix.NLM_F_DUMP, make([]byte, ruleHeaderSize), nil)
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil, fmt.Errorf("listing routing rules: %w", err)
	}
	for _, m := range replies {
		switch r := decodeRule(m); {
		case m[0] != unix.AF_INET && m[0] != unix.AF_INET6:
		case r.isOurs():
			ours = append(ours, r)
		default:
			others = append(others, r)
		}
	}
	return ours, others, nil
}

// at returns a family's rules from a priority on, in the order in which they can be added.
func (g Goal) at(first uint32, ipv6 bool) (rules []Listed) {
	end := Listed{Priority: first + uint32(last), Match: Match{IPv6: ipv6}, action: unix.FR_ACT_NOP, protocol: protocol}
	for level := range last {
		for _, r := range g.Rules {
			if r.IPv6 != ipv6 || r.Level != level {
				continue
			}
			listed := Listed{Priority: first + uint32(level), Match: r.Match, table: r.Table, action: unix.FR_ACT_TO_TBL, protocol: protocol}
			if r.Table == 0 {
				listed.action, listed.target = unix.FR_ACT_GOTO, end.Priority
			}
			rules = append(rules, listed)
		}
	}
	if len(rules) == 0 {
		return nil
	}
	return slices.Insert(rules, 0, end)
}

// rules moves ours to their place. A pass that only compares takes them where they stand.
func (p *pass) rules() error {
	ours, others, err := p.socket.rules()
	if err != nil {
		return err
	}
	var wanted []Listed
	for _, ipv6 := range []bool{false, true} {
		first, isThere := standing(ours, ipv6)
		if p.apply || !isThere {
			first, _ = place(others, ipv6)
		}
		wanted = append(wanted, p.goal.at(first, ipv6)...)
	}
	p.addRules(wanted, ours)
	strays := slices.DeleteFunc(ours, func(got Listed) bool { return slices.Contains(wanted, got) })
	// From the front, what skips would go before what it skips.
	for _, got := range slices.Backward(strays) {
		if got.action != unix.FR_ACT_NOP {
			p.deleteRule(got)
		}
	}
	for _, got := range strays {
		if got.action == unix.FR_ACT_NOP {
			p.deleteRule(got)
		}
	}
	if !p.apply || len(strays) == 0 {
		return nil
	}
	// The kernel deletes the first rule that has all of a request's matches, which may be another.
	ours, _, err = p.socket.rules()
	p.addRules(wanted, ours)
	return err
}

func (p *pass) addRules(wanted, ours []Listed) {
	for _, want := range wanted {
		if !slices.Contains(ours, want) {
			header, rest := want.encode()
			p.mend(want.String()+" is missing", func() error {
				_, err := p.socket.ask(unix.RTM_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_ACK, header, rest)
				return err
			})
		}
	}
}

func (p *pass) deleteRule(r Listed) {
	header, rest := r.encode()
	p.mend(r.String()+" is left over", func() error { return p.socket.change(unix.RTM_DELRULE, header, rest) })
}
