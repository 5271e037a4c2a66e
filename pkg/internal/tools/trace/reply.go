package trace

import "ip-masq/pkg/internal/rules/tracer"

// Reply is what would become of the answer to a packet that left.
type Reply struct {
	Outcome ReplyOutcome `json:"outcome"`
	// Reason is set unless it returns.
	Reason string `json:"reason,omitempty"`
	Rule   *Rule  `json:"rule,omitempty"`
}

// ReplyOutcome says whether a reply reaches the container.
type ReplyOutcome string

// The outcomes.
const (
	Returns     ReplyOutcome = "returns"
	Lost        ReplyOutcome = "lost"
	NotFollowed ReplyOutcome = "not followed"
)

// replyOn returns nil if the packet did not leave by another link.
func replyOn(t tracer.Trip) *Reply {
	if t.Unfollowed != nil {
		return &Reply{Outcome: NotFollowed, Reason: t.Unfollowed.Error()}
	}
	if t.Reply == nil {
		return nil
	}
	if loss := LossOn(t); loss != nil {
		return &Reply{Outcome: Lost, Reason: "it " + loss.String(), Rule: loss.Rule()}
	}
	return &Reply{Outcome: Returns}
}
