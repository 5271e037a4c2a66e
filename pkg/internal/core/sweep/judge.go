// Package sweep decides whose rules may be removed. It needs a proof of death
// and no sign of life; in doubt it keeps, and says why.
package sweep

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/rules/foreign"
	"ip-masq/pkg/internal/store/records"
)

// Ours is one of our attachments: a record, rules in the kernel, or both.
type Ours struct {
	Key names.Key
	// Names is zero where no record, comment or mapping gives them.
	Names     names.Attachment
	Record    *records.Record
	Addresses []netip.Addr
	HasRules  bool
	// Damaged is set if there is a record that cannot be read.
	Damaged bool
}

// Verdict is the judgement on one suspect. The zero value is for a container
// that is plainly alive, and not worth a word.
type Verdict struct {
	Dead   bool
	Reason string
	// overrulable is set while a sign of life may still save the suspect.
	overrulable bool
}

func proven(reason string) Verdict { return Verdict{Dead: true, Reason: reason, overrulable: true} }

func kept(reason string) Verdict { return Verdict{Reason: reason} }

// Orders are what a caller knows for certain. No sign of life overrules them.
type Orders struct {
	// Valid is GC's list, if HasValid.
	Valid    []types.GCAttachment
	HasValid bool
	// Only names one container: it is removed, and no other is looked at.
	Only string
}

// Evidence is all that is known about one network.
type Evidence struct {
	Orders
	Network, BootID string
	// Records holds those of every network.
	Records []*records.Record
	// Leases must have been read after the rules, so that it has the lease of
	// each container whose ADD is under way.
	Leases Leases
	// Answering probes addresses on the node's links.
	Answering func([]netip.Addr) map[netip.Addr]bool

	answers map[netip.Addr]bool
	owners  map[netip.Addr]*records.Record
	leased  map[string]time.Time
	// leasedKeys is made on first need. vagueLease is set if a lease gives no key.
	leasedKeys map[names.Key]bool
	vagueLease bool
}

// Judge returns a verdict for each suspect, in their order. Calling it again
// with newer leases probes no address twice.
func (e *Evidence) Judge(ours []Ours, others []foreign.Rules) (forOurs, forOthers []Verdict) {
	e.index()
	forOurs = make([]Verdict, len(ours))
	for i, o := range ours {
		forOurs[i] = e.judgeOurs(o)
	}
	// Other plugins' rules are judged as if ours were sure to go, so that one
	// probe serves both. Ours that it saves are then known to be alive.
	forOthers = e.judgeOthers(others, ours, forOurs)
	var doubted []netip.Addr
	for i, o := range ours {
		doubted = append(doubted, e.toProbe(forOurs[i], o.Names.ContainerID, o.Addresses)...)
	}
	for i, r := range others {
		doubted = append(doubted, e.toProbe(forOthers[i], r.ContainerID, r.Addresses)...)
	}
	e.probe(doubted)

	for i, o := range ours {
		forOurs[i] = e.unlessAnswering(forOurs[i], o.Names.ContainerID, o.Addresses)
	}
	forOthers = e.judgeOthers(others, ours, forOurs)
	for i, r := range others {
		forOthers[i] = e.unlessAnswering(forOthers[i], r.ContainerID, r.Addresses)
	}
	return forOurs, forOthers
}

func (e *Evidence) index() {
	e.leasedKeys, e.vagueLease = nil, false
	e.owners, e.leased = map[netip.Addr]*records.Record{}, map[string]time.Time{}
	for _, r := range e.Records {
		if r.Death(e.BootID) == "" {
			for _, addr := range r.Owned() {
				e.owners[addr] = r
			}
		}
	}
	for _, lease := range e.Leases {
		if newest, seen := e.leased[lease.ContainerID]; !seen || lease.Written.After(newest) {
			e.leased[lease.ContainerID] = lease.Written
		}
	}
}

// rival returns the other container of this network that has addr now, or "".
func (e *Evidence) rival(addr netip.Addr, id string) string {
	holder := e.Leases[addr].ContainerID
	if r := e.owners[addr]; holder == "" && r != nil && r.Network == e.Network {
		holder = r.ContainerID
	}
	if holder == id {
		return ""
	}
	return holder
}

// IsAnothers reports whether addr is known to belong to a container other than id.
func (e *Evidence) IsAnothers(addr netip.Addr, id string) bool {
	r := e.owners[addr]
	return e.rival(addr, id) != "" || r != nil && r.Network != e.Network
}

// HasLease reports whether the store had a lease for id when Judge last ran.
func (e *Evidence) HasLease(id string) bool {
	_, leased := e.leased[id]
	return leased
}

// byAddresses looks for the proofs that IPAM gives.
func (e *Evidence) byAddresses(id string, addrs []netip.Addr) Verdict {
	for _, addr := range addrs {
		if rival := e.rival(addr, id); rival != "" {
			return proven(fmt.Sprintf("its address %s was given to %s", addr, rival))
		}
	}
	if e.Leases != nil && !e.HasLease(id) {
		return proven(noLease)
	}
	return Verdict{}
}

const (
	notInList = "it is not among GC's valid attachments"
	named     = "it was named with --container"
	noLease   = "host-local has no lease for it"
	noOwner   = "no comment, record or mapping says whose it is"
	noStore   = "it has no record, and no lease store was located for its network"
)

func (e *Evidence) judgeOurs(o Ours) Verdict {
	id := o.Names.ContainerID
	switch {
	case e.Only != "" && id == e.Only:
		return Verdict{Dead: true, Reason: named}
	case e.Only != "":
		return Verdict{}
	case e.HasValid:
		listed := func(a types.GCAttachment) bool {
			if id != "" {
				return a.ContainerID == id && a.IfName == o.Names.IfName
			}
			return names.Attachment{Network: e.Network, ContainerID: a.ContainerID, IfName: a.IfName}.Key() == o.Key
		}
		if slices.ContainsFunc(e.Valid, listed) {
			return Verdict{}
		}
		return Verdict{Dead: true, Reason: notInList}
	case o.Damaged && !o.HasRules:
		return Verdict{Dead: true, Reason: "its record is damaged, and it has no rules"}
	case id == "":
		return e.judgeNameless(o.Key)
	}
	if o.Record != nil {
		if death := o.Record.Death(e.BootID); death != "" {
			return proven(death)
		}
	}
	v := e.byAddresses(id, o.Addresses)
	switch {
	case v.Dead && o.Record != nil && o.Record.HostLink.HasPeer():
		return kept(v.Reason + ", but its link " + o.Record.HostLink.Name + " still exists")
	case !v.Dead && o.Record == nil && e.Leases == nil:
		return kept(noStore)
	}
	return v
}

// judgeNameless needs no ID: a key is a hash of the names that a lease holds.
func (e *Evidence) judgeNameless(key names.Key) Verdict {
	if e.leasedKeys == nil {
		e.leasedKeys = map[names.Key]bool{}
		for _, lease := range e.Leases {
			e.leasedKeys[names.Attachment{Network: e.Network, ContainerID: lease.ContainerID, IfName: lease.IfName}.Key()] = true
			e.vagueLease = e.vagueLease || lease.IfName == ""
		}
	}
	switch {
	case e.leasedKeys[key]:
		return Verdict{}
	case e.Leases == nil || e.vagueLease:
		return kept(noOwner)
	}
	return proven(noLease)
}

// fate sums up our attachments of one container ID.
type fate struct {
	alive bool
	// death is the verdict on the latest record that shows one, written at added.
	death Verdict
	added time.Time
}

func (e *Evidence) judgeOthers(others []foreign.Rules, ours []Ours, forOurs []Verdict) []Verdict {
	fates := map[string]fate{}
	for i, o := range ours {
		f := fates[o.Names.ContainerID]
		switch {
		case o.Record == nil:
		case !forOurs[i].Dead:
			f.alive = true
		case o.Record.Added.After(f.added):
			f.death, f.added = proven(forOurs[i].Reason), o.Record.Added
		}
		fates[o.Names.ContainerID] = f
	}
	verdicts := make([]Verdict, len(others))
	for i, r := range others {
		verdicts[i] = e.judgeOther(r, fates[r.ContainerID])
	}
	return verdicts
}

func (e *Evidence) judgeOther(r foreign.Rules, f fate) Verdict {
	leased, hasLease := e.leased[r.ContainerID]
	switch {
	case e.Only != "" && r.ContainerID == e.Only:
		return Verdict{Dead: true, Reason: named}
	case e.Only != "":
		return Verdict{}
	case r.ContainerID == "":
		return kept(noOwner)
	case r.Guessed && e.livesElsewhere(r.ContainerID):
		return Verdict{}
	case e.HasValid && slices.ContainsFunc(e.Valid, func(a types.GCAttachment) bool { return a.ContainerID == r.ContainerID }):
		return Verdict{}
	case e.HasValid:
		// The list says nothing of a container that is on another network.
		return Verdict{Dead: true, Reason: notInList, overrulable: r.Guessed}
	case f.alive:
		return Verdict{}
	case f.death.Dead && hasLease && leased.After(f.added):
		return kept(f.death.Reason + ", but its ID has a newer lease")
	case f.death.Dead:
		return f.death
	case hasLease:
		return Verdict{}
	}
	if v := e.byAddresses(r.ContainerID, r.Addresses); v.Dead {
		return v
	}
	return kept(noStore)
}

func (e *Evidence) livesElsewhere(id string) bool {
	return slices.ContainsFunc(e.Records, func(r *records.Record) bool {
		return r.ContainerID == id && r.Network != e.Network && r.Death(e.BootID) == ""
	})
}

// toProbe returns the addresses whose answer would overrule v.
func (e *Evidence) toProbe(v Verdict, id string, addrs []netip.Addr) []netip.Addr {
	if !v.overrulable {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return e.IsAnothers(addr, id) })
}

func (e *Evidence) probe(addrs []netip.Addr) {
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		_, asked := e.answers[addr]
		return asked
	})
	if len(addrs) == 0 {
		return
	}
	if e.answers == nil {
		e.answers = map[netip.Addr]bool{}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	addrs = slices.Compact(addrs)
	answering := e.Answering(addrs)
	for _, addr := range addrs {
		e.answers[addr] = answering[addr]
	}
}

func (e *Evidence) unlessAnswering(v Verdict, id string, addrs []netip.Addr) Verdict {
	for _, addr := range e.toProbe(v, id, addrs) {
		if e.answers[addr] {
			return kept(fmt.Sprintf("%s, but %s still answers", v.Reason, addr))
		}
	}
	return v
}
