package node

import (
	"errors"
	"log/slog"
	"net/netip"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/ruleset"
	"ip-masq/pkg/internal/core/sweep"
	"ip-masq/pkg/internal/linux/sockets"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

// scope is what a verb has changed in the records, and so how much of the kernel converge
// must look at. It widens by itself to the whole node where it meets damage.
type scope struct {
	// adding is an ADD's attachment. isNew says that nothing was known of it or its addresses.
	adding *inventory.Member
	isNew  bool
	// linking says that adding has its rules already, and has now got its veth.
	linking bool
	// leaving is a DEL's record.
	leaving *records.Record
	// put holds the other records whose rules are to follow them.
	put []*records.Record
	// migrating is a record that is stored only once its rules are there.
	migrating *records.Record
	// remove lose their rules and then their records; evict only their rules.
	remove []records.Removal
	evict  []names.Key
	// sets names the rule sets to change, beside those of the records above.
	sets []backend.RuleSet
	// undone says that a failed call may have left paths or guard entries that no record needs.
	undone bool
	// all, unless nil, has every live container compared with the kernel.
	all *review

	// vacated holds the addresses whose flows end, but for those of the open connections.
	vacated []netip.Addr
	open    []sockets.Connection
	// reconnects says that the ADD's container has been sending with no rules of ours.
	reconnects bool
	// tookOver says that we now masquerade what a program that has gone left untranslated.
	tookOver bool

	// sweep is nil for none. With a newcomer it runs only if that one's quick check finds a suspect.
	sweep    *sweep.Request
	newcomer *records.Record
	// replay brings back the rules of the wrapper's plugins. checked is the attachment of a CHECK.
	replay  bool
	checked names.Key
}

// review is the scope of a whole node.
type review struct {
	// before and after hold the live records as they were and as they are. Drift is
	// told from a move by comparing the kernel with the first.
	before, after []*records.Record
	// moved is set if some need other rules than before.
	moved bool
	// older holds the addresses that had older flows before the move.
	older []netip.Addr
	// asked is set if the verb has found out itself which networks are served.
	asked bool
}

// result is what converge did, or under a read-only hold would do.
type result struct {
	// err says why the scope's own attachments are not as their records say.
	err error
	// troubles says what else could not be done.
	troubles []error
	// untagged says which containers have no kill switch.
	untagged error
	repairs  []Repair
	swept    sweep.Report
	sweepErr error
}

// Repair is drift that was put right.
type Repair struct {
	Place string `json:"place"`
	Drift string `json:"drift"`
}

func (r *result) trouble(err error) {
	if err != nil {
		r.troubles = append(r.troubles, err)
	}
}

// allErrors is for a verb that answers for the whole node.
func (r result) allErrors() error {
	return errors.Join(r.err, r.sweepErr, errors.Join(r.troubles...))
}

// ownError is for a verb that other containers' troubles never fail. It logs those.
func (r result) ownError(log *slog.Logger) error {
	if err := errors.Join(r.sweepErr, errors.Join(r.swept.Warnings...)); err != nil {
		log.Warn("cannot remove all that dead containers have left; ip-masq gc tries again", "error", err)
	}
	r.logTroubles(log)
	return r.err
}

func (r result) logTroubles(log *slog.Logger) {
	if r.untagged != nil {
		log.Warn("if the firewall's rules are flushed, connections meant for a gateway or an interface can leave directly", "error", r.untagged)
	}
	for _, err := range r.troubles {
		log.Warn("cannot finish a repair or a clean-up; the next call or ip-masq sync tries again", "error", err)
	}
}

// convergence is one run of converge, with what its earlier steps have found.
type convergence struct {
	*hold
	scope scope
	result

	drifts      map[backend.RuleSet]ruleset.Drift
	guardFaults []string
	// guarded is set if the guard has followed the one attachment that comes or goes.
	guarded bool
	// hasSwept is set if a sweep came to remove.
	hasSwept bool
	// lost is set if a rule set was not as its stamp says, or had none.
	lost bool
	// mended is set if rules or paths that had been there were put back.
	mended bool
	// unstamped holds the addresses of running containers whose rules the state knew nothing of.
	unstamped []netip.Addr
}

// converge is the one way in which the kernel comes to follow the records. It adds what
// is missing, removes what is unused, and last ends the flows that contradict the outcome.
func (h *hold) converge(s scope) result {
	c := &convergence{hold: h, scope: s}
	c.vacate()
	c.compare()
	for _, step := range []func() error{c.guardOne, c.holdReplies, c.openPaths, c.changeRules, c.settleRecords} {
		c.err = step()
		if c.err != nil {
			return c.result
		}
	}
	c.checkOtherRuleSets()
	c.resumeLearning()
	suspects := c.lookForSuspects()
	c.sweep(suspects)
	c.replay(suspects)
	c.closePaths()
	c.trouble(c.untagVeths())
	c.untagged = c.tagVeths()
	c.guardAll()
	c.releaseReplies()
	c.askAfterRepair()
	c.dropQueuedPackets()
	c.endUntranslatedFlows()
	c.endWrongFlows()
	return c.result
}

// removes reports whether something may have lost its last user.
func (c *convergence) removes() bool {
	return len(c.scope.remove)+len(c.scope.evict) > 0 || c.scope.undone || c.hasSwept
}
