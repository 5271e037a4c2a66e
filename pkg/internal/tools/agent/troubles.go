package agent

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/store/nodestatus"
	"ip-masq/pkg/internal/tools/doctor"
)

const (
	// memory is how long something that happened, and is over, counts as trouble.
	memory = 10 * time.Minute
	// A network's own pod rewrites its conflist once when it restarts.
	manyRewrites = 3
	// A new node waits a while for its network's conflist.
	installPatience = 2 * time.Minute
)

// troubles is what the agent has seen for itself, and what it has told of.
type troubles struct {
	// failure is why the node is not set up, and has not been since failingSince.
	failure      error
	failingSince time.Time
	advice       []advice
	edits        []occurrence
	affected     []occurrence
	told         map[topic]nodestatus.Trouble
}

// advice is on a policy that works, but perhaps not as its author thinks.
type advice struct {
	reason nodestatus.Reason
	text   string
}

type occurrence struct {
	text string
	at   time.Time
}

// topic is what makes two troubles the same, though a count in their messages may differ.
type topic struct {
	reason  nodestatus.Reason
	subject string
}

// check names the one of doctor's to which a fault belongs. It is "" for other troubles.
func (t topic) check() string {
	switch t.reason {
	case nodestatus.BadPolicy:
		return "policy"
	case nodestatus.DoctorFault:
		return t.subject
	}
	return ""
}

func (t *troubles) setFailure(err error) {
	if t.failure == nil {
		t.failingSince = time.Now()
	}
	t.failure = err
}

func (t *troubles) forgetOld() {
	isOld := func(o occurrence) bool { return time.Since(o.at) > memory }
	t.edits, t.affected = slices.DeleteFunc(t.edits, isOld), slices.DeleteFunc(t.affected, isOld)
}

// rewritten returns the last edit to have been needed again and again, or "".
func (t *troubles) rewritten() (edit string) {
	counts := map[string]int{}
	for _, o := range t.edits {
		if counts[o.text]++; counts[o.text] > manyRewrites {
			edit = o.text
		}
	}
	return edit
}

// findings returns what doctor cannot see, in its form.
func (t *troubles) findings() []doctor.Finding {
	finding := func(check string, level doctor.Level, found bool) doctor.Finding {
		if !found {
			level = doctor.OK
		}
		return doctor.Finding{Level: level, Check: check}
	}
	return []doctor.Finding{
		finding("agent", doctor.Fault, t.failure != nil),
		finding("configmap", doctor.Warning, len(t.advice) > 0),
		finding("rewrites", doctor.Warning, t.rewritten() != ""),
	}
}

// list returns the troubles of this moment, each as it was first told.
func (t *troubles) list(findings []doctor.Finding) (list []nodestatus.Trouble) {
	told := map[topic]nodestatus.Trouble{}
	add := func(reason nodestatus.Reason, subject, message string) {
		key := topic{reason, subject}
		if _, repeated := told[key]; repeated {
			return
		}
		trouble, lasts := t.told[key]
		if !lasts {
			trouble = nodestatus.Trouble{Reason: reason, Check: key.check(), Message: message, Since: time.Now()}
		}
		told[key], list = trouble, append(list, trouble)
	}

	if _, isPolicy := errors.AsType[*config.Error](t.failure); isPolicy {
		add(nodestatus.BadPolicy, t.failure.Error(), t.failure.Error())
	} else if t.failure != nil && time.Since(t.failingSince) > installPatience {
		add(nodestatus.DoctorFault, "agent", "agent: "+t.failure.Error())
	}
	for _, f := range findings {
		switch {
		case f.Level != doctor.Fault:
		case f.Check == "policy":
			add(nodestatus.BadPolicy, f.Message, f.Message)
		default:
			add(nodestatus.DoctorFault, f.Check, f.Check+": "+f.Message)
		}
	}
	for _, one := range t.advice {
		add(one.reason, one.text, one.text)
	}
	if edit := t.rewritten(); edit != "" {
		add(nodestatus.ConflistRewritten, "", fmt.Sprintf("Another program keeps rewriting a conflist that cannot have a copy, and pods that start in between have no policy "+
			"for a second. Put the entry into that program's template. The entry was put back over %d times in %.0f minutes: %s", manyRewrites, memory.Minutes(), edit))
	}
	if len(t.affected) > 0 {
		add(nodestatus.ConnectionsAffected, "", t.affected[0].text)
	}
	t.told = told
	return list
}
