package node

import (
	"bytes"
	"errors"
	"maps"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/rules/iptables"
	"ip-masq/pkg/internal/rules/plan"
	"ip-masq/pkg/internal/rules/xtables"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
)

// Survey is the state of a node at one moment, for doctor.
type Survey struct {
	Live       []*records.Record
	Unreadable []records.Unreadable
	Networks   []NetworkSurvey
	// Drift holds what differs from the records, by place.
	Drift map[backend.RuleSet][]string
	// Suspects is what a sweep would find.
	Suspects []Finding
	// Others holds all of bridge's and portmap's rules, dead or not.
	Others   []foreign.Rules
	IPTables []IPTablesSurvey

	// NFTablesFault is empty if nftables can be used.
	NFTablesFault string
	// Own is the node's own iptables and ip6tables, as far as it has them.
	Own []OwnIPTables
	// Unread says what could not be looked at.
	Unread error
}

// NetworkSurvey is a network's configuration as it stands in the files.
type NetworkSurvey struct {
	Name string
	// Current is nil if even the last good policy cannot be had; Fault says why.
	Current *revisions.Revision
	Fault   error
	// Unusable is set if a new container would be refused for want of a back end.
	Unusable error
	// Outdated counts the containers whose rules a sync would change.
	Outdated int
}

// IPTablesSurvey is one loaded nat table.
type IPTablesSurvey struct {
	xtables.Program
	NAT xtables.Chains
}

// OwnIPTables is a program, whose Missing is nil if it could not be probed.
type OwnIPTables struct {
	xtables.Program
	NoNAT bool
}

// Survey looks at everything and changes nothing.
func (n *Node) Survey() (*Survey, error) {
	t, err := n.beginReading()
	if err != nil {
		return nil, err
	}
	defer t.end()
	if err := t.inNodeNamespace(); err != nil {
		return nil, err
	}
	found, err := t.gather(true)
	if err != nil {
		return nil, err
	}
	s := &Survey{Live: liveAmong(found.records, t.bootID), Unreadable: found.unreadable, Others: found.others, Drift: map[backend.RuleSet][]string{}}
	s.Suspects, s.Unread = t.sweepGathered(*found, SweepOptions{DryRun: true}, true)
	for _, place := range t.placesInUse(s.Live) {
		drift, err := t.placeDrift(place, s.Live, nil)
		if s.Unread = errors.Join(s.Unread, err); len(drift) > 0 {
			s.Drift[place] = drift
		}
	}
	for _, place := range backend.RuleSets() {
		if loaded, _ := t.hasNAT(place); loaded && t.tools[place] != nil {
			if dump, err := t.tools[place].Save(); err == nil {
				s.IPTables = append(s.IPTables, IPTablesSurvey{t.tools[place].Program, dump.NAT})
			}
		}
	}
	s.NFTablesFault, err = t.nftablesFault()
	s.Unread = errors.Join(s.Unread, err)
	s.Own = t.surveyOwnIPTables()
	s.Networks, err = t.surveyNetworks(s.Live)
	s.Unread = errors.Join(s.Unread, err)
	return s, nil
}

func (t *turn) surveyOwnIPTables() []OwnIPTables {
	var all []OwnIPTables
	for _, f := range plan.Families() {
		program, err := t.state.Programs.Find("", f)
		if err != nil {
			continue
		}
		own := OwnIPTables{Program: program}
		if own.Missing == nil {
			inScratchNamespace(func() {
				lacks, err := iptables.Probe(&xtables.Tool{Program: program})
				if own.NoNAT = errors.Is(err, iptables.ErrNoNAT); err == nil {
					own.Missing = &lacks
				}
			})
		}
		all = append(all, own)
	}
	return all
}

// inScratchNamespace runs probe, and its children, in a new network namespace,
// so that it leaves no table behind. Without CAP_SYS_ADMIN it runs nothing.
func inScratchNamespace(probe func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked: the thread ends with the goroutine
		if unix.Gettid() == unix.Getpid() {
			// The main thread would live on, and /proc/self would show the scratch one.
			inScratchNamespace(probe)
			runtime.UnlockOSThread()
		} else if unix.Unshare(unix.CLONE_NEWNET) == nil {
			probe()
		}
	}()
	<-done
}

func (t *turn) surveyNetworks(live []*records.Record) ([]NetworkSurvey, error) {
	newest, err := t.lastGood()
	current := map[string]*revisions.Revision{}
	outdated := map[string]int{}
	for _, r := range live {
		rev, resolved := current[r.Revision]
		if old, err := t.Revision(r); !resolved && err == nil {
			rev, _ = t.revisions.Resolve(r.Network, old.Entry, old.Wrapped)
			current[r.Revision] = rev
		}
		if rev != nil && rev.ID != r.Revision {
			moved := *r
			if t.use(&moved, rev); !bytes.Equal(t.fingerprint(r), t.fingerprint(&moved)) {
				outdated[r.Network]++
			}
		}
	}
	var networks []NetworkSurvey
	for _, name := range slices.Sorted(maps.Keys(newest)) {
		s := NetworkSurvey{Name: name, Outdated: outdated[name]}
		if s.Current, s.Fault = t.revisions.Resolve(name, newest[name].Entry, newest[name].Wrapped); s.Fault == nil {
			s.Fault, s.Unusable = s.Current.Fault, t.canAdd(s.Current.Settings)
		}
		networks = append(networks, s)
	}
	return networks, err
}
