package agent

import (
	"log/slog"
	"time"

	"ip-masq/pkg/internal/core/flows"
)

// reporter gives each warning and note once, since an install follows every container's start.
type reporter struct {
	log      *slog.Logger
	troubles *troubles
	attempt  *attempt
	said     map[string]bool
}

// attempt is what one install has set out to do. It counts only if that succeeds.
type attempt struct {
	changed bool
	edits   []occurrence
}

func (r reporter) Change(text, diff string) {
	r.log.Info(text)
	r.attempt.changed = true
	if diff != "" {
		r.attempt.edits = append(r.attempt.edits, occurrence{text, time.Now()})
	}
}

func (r reporter) Affected(groups []flows.Group) {
	text := flows.Summary(groups)
	r.troubles.affected = append(r.troubles.affected, occurrence{text, time.Now()})
	r.Warn(text)
}

func (r reporter) Note(text string) {
	if r.isNew(text) {
		r.log.Info(text)
	}
}

func (r reporter) Warn(text string) {
	if r.isNew(text) {
		r.log.Warn(text)
	}
}

func (r reporter) isNew(text string) bool {
	const remembered = 1000
	if len(r.said) > remembered {
		clear(r.said)
	}
	isNew := !r.said[text]
	r.said[text] = true
	return isNew
}
