package inventory

import (
	"log/slog"
	"net/netip"

	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/policy"
)

// Snapshot is an inventory that has been read in full, for the commands. It is not for concurrent use.
type Snapshot struct {
	// Records holds every readable record, dead ones too, oldest first.
	Records    []*records.Record
	Live       []*records.Record
	Unreadable []records.Unreadable
	State      *records.State

	host     Host
	liveness *records.Liveness
	today    revisions.Today
}

// Read takes no lock. It refuses a caller outside the containers' network namespace.
func Read(dataDir string, log *slog.Logger) (*Snapshot, error) {
	return On(NewHost(dataDir, logging.ForCommand(log)))
}

// On is Read for any host.
func On(host Host) (*Snapshot, error) {
	s, err := read(host)
	if err != nil {
		return nil, err
	}
	return s, s.liveness.AtHome(s.Records)
}

// ReadAnywhere is Read for a caller that can do without knowing who is alive.
func ReadAnywhere(dataDir string, log *slog.Logger) (*Snapshot, error) {
	return read(NewHost(dataDir, logging.ForCommand(log)))
}

func read(host Host) (*Snapshot, error) {
	inv, err := host.Take()
	if err != nil {
		return nil, err
	}
	snapshot, err := inv.Snapshot()
	if err != nil {
		return nil, err
	}
	for _, u := range snapshot.Unreadable {
		host.Logs.Own.Warn("skipping a record", "error", u.Err)
	}
	return snapshot, nil
}

// Snapshot reads all the records.
func (inv *Inventory) Snapshot() (*Snapshot, error) {
	all, unreadable, err := inv.Records.All()
	if err != nil {
		return nil, err
	}
	host := inv.Host
	host.Records = host.Records.Uncached()
	return &Snapshot{
		Records: all, Live: inv.Liveness.Live(all), Unreadable: unreadable, State: inv.State,
		host: host, liveness: inv.Liveness, today: revisions.Today{Store: inv.Revisions},
	}, nil
}

// Host returns the node's files and kernel.
func (s *Snapshot) Host() Host { return s.host }

// Store returns the records as they are by now.
func (s *Snapshot) Store() records.Store { return s.host.Records }

// Status returns "live", "dead" or "unknown", and for the last two why.
func (s *Snapshot) Status(r *records.Record) (status, reason string) {
	if death := s.liveness.Death(r); death != "" {
		return "dead", death
	}
	if err := s.liveness.Elsewhere(r); err != nil {
		return "unknown", err.Error()
	}
	return "live", ""
}

// Owners returns whose each address is. The dead of this boot count: their
// connections stay theirs until they are swept.
func (s *Snapshot) Owners() map[netip.Addr]*records.Record {
	owners := map[netip.Addr]*records.Record{}
	for _, r := range s.Records {
		if r.BootID == s.State.BootID {
			for _, addr := range r.Owned() {
				owners[addr] = r
			}
		}
	}
	return owners
}

// RevisionOf returns the configuration that a record's rules follow.
func (s *Snapshot) RevisionOf(r *records.Record) (*revisions.Revision, error) {
	return s.host.Revisions.Of(r)
}

// PolicyOf returns the policy that a record's rules follow.
func (s *Snapshot) PolicyOf(r *records.Record) (policy.Policy, error) {
	return s.host.Revisions.PolicyOf(r)
}

// Policies returns the store that the snapshot reads.
func (s *Snapshot) Policies() *revisions.Store { return s.host.Revisions }

// Today returns the configuration that a sync would move a record to.
func (s *Snapshot) Today(r *records.Record) (*revisions.Revision, error) {
	old, err := s.RevisionOf(r)
	if err != nil {
		return nil, err
	}
	current, _, err := s.today.For(r.Network, old)
	return current, err
}

// Network is a network's configuration as it stands in the files.
type Network struct {
	Name string
	// Current is nil if even the last good policy cannot be had.
	Current *revisions.Revision
	// Fault says why the files are not in force.
	Fault error
}

// Networks returns those that use ip-masq, in order.
func (s *Snapshot) Networks() ([]Network, error) {
	known, err := s.host.networks(s.Records, s.State.Paths)
	var networks []Network
	for _, name := range known {
		n := Network{Name: name}
		var good *revisions.Revision
		if good, n.Fault = s.host.Revisions.LastGood(name); n.Fault == nil {
			n.Current, _, n.Fault = s.today.For(name, good)
		}
		if n.Fault == nil {
			n.Fault = n.Current.Fault
		}
		networks = append(networks, n)
	}
	return networks, err
}

// Facts returns what is known of a network's other masquerader.
func (s *Snapshot) Facts(network string) facts.Network { return s.host.Facts.Network(network) }
