package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/linux/conntrack"
	"ip-masq/pkg/internal/tools/trace"
	"ip-masq/pkg/policy"
)

const repliesCheck = "replies"

// checkReplies looks at the way back.
func (e *exam) checkReplies() {
	for _, outings := range e.outings {
		i := slices.IndexFunc(outings, func(o outing) bool {
			// Other checks tell of these two.
			return o.loss != nil && o.loss.OfReply && o.loss.Cause != trace.Untracked && o.loss.Cause != trace.NotForwarding
		})
		if i >= 0 {
			o := outings[i]
			e.addToLike(o.loss.String(), repliesCheck, fmt.Sprintf("the reply to a trace from %s to %s %s", o.addr, trace.Anywhere(o.addr), o.loss),
				e.remedyFor(o.loss, o.subnet, trace.LinkName(o.First.In), allowance{destination: o.subnet, replies: true, published: true}))
		}
	}
	e.checkAnswers()
	e.conclude(repliesCheck, "a trace's reply comes back to its container", func(o outing) error { return o.unreturned() })
}

// remedyFor is for a connection from a range that is behind the link home.
func (e *exam) remedyFor(loss *trace.Loss, from netip.Prefix, home string, allowances ...allowance) string {
	to := loss.Destination.Addr()
	switch loss.Cause {
	case trace.Filtered:
		return admit(loss, allowances...)
	case trace.Untracked:
		return e.stopUntracking(loss.Journey)
	case trace.NotForwarding:
		return e.forwardingRemedy(to.Is6(), []string{loss.InLink})
	case trace.ReversePath:
		return setTo(2, linkSetting("ipv4", loss.InLink, "rp_filter"))
	}
	ip := fmt.Sprintf("ip -%d", map[bool]int{false: 4, true: 6}[to.Is6()])
	if !loss.OfReply || !from.IsValid() {
		return fmt.Sprintf("%s rule show; %[1]s route show table all # what routes %s", ip, to)
	}
	// A VPN's table often comes before the main one, and takes the containers' range with the rest.
	lines := []string{fmt.Sprintf("%s route replace %s dev %s", ip, from, words.Quote(home))}
	if isRoutedByOtherTable(loss) {
		lines = []string{fmt.Sprintf("%s rule add to %s lookup main", ip, from)}
	}
	return strings.Join(append(lines, "# to keep that, run it whenever the link or the VPN comes up"), "\n")
}

func isRoutedByOtherTable(loss *trace.Loss) bool {
	routes, err := netlink.RouteGetWithOptions(loss.Destination.Addr().AsSlice(), &netlink.RouteGetOptions{
		SrcAddr: loss.Source.Addr().AsSlice(), Iif: loss.InLink, Mark: loss.Mark,
	})
	return err == nil && routes[0].Table != unix.RT_TABLE_MAIN
}

// exemption is a range to which a subnet's containers keep their addresses.
type exemption struct {
	network      string
	subnet, kept netip.Prefix
	origin       policy.Origin
}

// countAnswer notes a member's connection, if a list exempts it.
func (e *exam) countAnswer(m member, f conntrack.Flow, d policy.Decision) {
	if d.Verdict != policy.Keep || !d.Range.IsValid() || d.Layer == policy.BuiltInLayer {
		return
	}
	x := exemption{m.record.Network, m.subnet, d.Range, d.Origin}
	if e.answers[x] == nil {
		e.answers[x] = &trace.Answers{}
	}
	e.answers[x].Count(f)
}

// checkAnswers finds the exempt ranges that never answer.
func (e *exam) checkAnswers() {
	const most = 10
	silent := slices.DeleteFunc(slices.Collect(maps.Keys(e.answers)), func(x exemption) bool { return !e.answers[x].AreMissing() })
	slices.SortFunc(silent, func(a, b exemption) int { return cmp.Or(a.kept.Compare(b.kept), a.subnet.Compare(b.subnet)) })
	for _, x := range silent[:min(len(silent), most)] {
		route := fmt.Sprintf("# on its router, route %s to this node; or stop exempting it:\n", x.subnet)
		e.add(Warning, repliesCheck, e.answers[x].Describe(x.kept), route+e.edit(x.network, x.origin))
	}
}
