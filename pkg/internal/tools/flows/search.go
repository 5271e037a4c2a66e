package flows

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/store/flowlog"
)

// maxFound bounds the memory of a search that fits most of a large log.
const maxFound = 200_000

// Query picks flows. Its zero value picks all.
type Query struct {
	// Source is the one before or after translation. Port 0 fits any.
	Source netip.AddrPort
	// Container is an ID, the start of one, or a name.
	Container string
}

// Fit says how well the query names a flow.
func (q Query) Fit(f *Flow) inventory.Fit {
	fits := func(end netip.AddrPort) bool {
		return end.Addr() == q.Source.Addr() && (q.Source.Port() == 0 || end.Port() == q.Source.Port())
	}
	switch {
	case q.Container != "":
		return inventory.FitOf(q.Container, f.ContainerID, f.Identity)
	case !q.Source.IsValid() || fits(f.TranslatedSource) || fits(f.Source):
		return inventory.ByAddress
	}
	return inventory.NoFit
}

// Loosest returns the least fit that counts: a container that the query names
// well hides the others, even while it has no connection.
func (q Query) Loosest(n *inventory.Snapshot) inventory.Fit {
	_, fit := inventory.Closest(n.Records, q.Container)
	// An earlier container may have had the name that is now another's ID.
	return min(max(fit, inventory.StartOfID), inventory.ByName)
}

// Found is a flow, and what the log adds to it.
type Found struct {
	Flow
	// Time is when it was opened; zero unless the log has it.
	Time time.Time `json:"time,omitzero"`
	// Ended is set if only the log has it.
	Ended bool `json:"ended,omitempty"`
}

// Result is the answer to a query.
type Result struct {
	Flows []Found `json:"flows"`
	// Gaps and Warnings say what the log cannot answer for.
	Gaps     []Event  `json:"gaps,omitzero"`
	Warnings []string `json:"warnings,omitzero"`
}

type search struct {
	Result
	query   Query
	loosest inventory.Fit
	// cut is set once flows were left out for their number.
	cut bool
}

// Search returns the tracked flows that fit, in the order of their sources.
// With a time it adds those that the logs have from then on, oldest first.
func Search(n *inventory.Snapshot, q Query, since time.Time) (Result, error) {
	s := search{Result: Result{Flows: []Found{}}, query: q, loosest: q.Loosest(n)}
	if !since.IsZero() {
		if err := s.readLogs(n.Store().Dir, since); err != nil {
			return Result{}, err
		}
	}
	latest := map[connection]int{}
	for i, f := range s.Flows {
		latest[f.connection()] = i
	}
	err := Each(n, func(f Flow) {
		if i, logged := latest[f.connection()]; logged {
			s.Flows[i].Ended = false
		} else if q.Fit(&f) >= s.loosest {
			s.Flows = append(s.Flows, Found{Flow: f})
		}
	})
	slices.SortStableFunc(s.Flows, func(a, b Found) int {
		return cmp.Or(a.Time.Compare(b.Time), a.Source.Compare(b.Source), a.Destination.Compare(b.Destination))
	})
	return s.Result, err
}

// connection tells one flow from another at one time.
type connection struct {
	attachment                  names.Attachment
	protocol                    string
	source, destination, seenAs netip.AddrPort
}

func (f *Flow) connection() connection {
	return connection{f.Attachment, f.Protocol, f.Source, f.Destination, f.TranslatedSource}
}

func (s *search) warn(format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

func (s *search) readLogs(dataDir string, since time.Time) error {
	settings, err := readLogSettings(dataDir)
	if len(settings.limitOf) == 0 {
		return cmp.Or(err, errors.New("no network keeps a flow log; set flowLog, and run ip-masq sync --watch"))
	}
	s.Gaps, s.Warnings = []Event{}, []string{}
	if err != nil {
		s.warn("a network's flow log is not known: %v", err)
	}
	for _, network := range slices.Sorted(maps.Keys(settings.pathOf)) {
		if settings.pathOf[network] == "" {
			s.warn("network %s has no flowLog", network)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(settings.limitOf)) {
		if err := s.readLog(path, since); err != nil {
			return fmt.Errorf("searching the flow log: %w", err)
		}
	}
	if s.cut {
		s.warn("only the newest %d logged connections are shown; give an address, a container or a shorter time", len(s.Flows))
	}
	return nil
}

func (s *search) readLog(path string, since time.Time) error {
	log, err := flowlog.Open(path)
	if err != nil {
		return err
	}
	defer log.Close()
	if !log.HasWriter() {
		s.warn("nothing is writing %s now; run ip-masq sync --watch", path)
	}
	var oldest Event
	if err := log.Lines(time.Time{}, func(line []byte) bool { return json.Unmarshal(line, &oldest) != nil }); err != nil {
		return err
	}
	if oldest.Time.IsZero() {
		s.warn("%s has no lines yet", path)
	} else if oldest.Time.After(since) {
		s.warn("%s has nothing from before %s", path, oldest.Time.Format(time.RFC3339))
	}
	damaged, mayFit := 0, s.query.sieve()
	err = log.Lines(since, func(line []byte) bool {
		if mayFit(line) && !s.take(line, since) {
			damaged++
		}
		return true
	})
	if damaged > 0 {
		s.warn("damaged lines in %s: %d", path, damaged)
	}
	return err
}

// sieve spares the decoding of most lines, which is most of a search's time.
// It passes all that are not plainly the flow of another source.
func (q Query) sieve() func(line []byte) bool {
	if !q.Source.IsValid() {
		return func([]byte) bool { return true }
	}
	wanted, flow, end := []byte(q.Source.Addr().String()), []byte(`"event":"flow"`), []byte("}\n")
	if q.Source.Port() != 0 {
		wanted = []byte(q.Source.String())
	}
	return func(line []byte) bool {
		return bytes.Contains(line, wanted) || !bytes.Contains(line, flow) || !bytes.HasSuffix(line, end)
	}
}

// take reports whether the line could be read.
func (s *search) take(line []byte, since time.Time) bool {
	var e Event
	switch err := json.Unmarshal(line, &e); {
	case err != nil || e.Time.IsZero():
		return false
	case e.Time.Before(since):
	case e.Kind == KindLost && e.Gap != nil:
		s.Gaps = append(s.Gaps, e)
	case e.Kind == KindFlow && e.Flow != nil && s.query.Fit(e.Flow) >= s.loosest:
		if len(s.Flows) == maxFound {
			slices.SortStableFunc(s.Flows, func(a, b Found) int { return a.Time.Compare(b.Time) })
			s.Flows, s.cut = slices.Delete(s.Flows, 0, maxFound/2), true
		}
		s.Flows = append(s.Flows, Found{Flow: *e.Flow, Time: e.Time, Ended: true})
	}
	return true
}
