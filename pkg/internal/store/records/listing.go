package records

import (
	"cmp"
	"maps"
	"slices"

	"ip-masq/pkg/internal/base/names"
)

// listing is the records as one holder of the lock has read and then changed them.
type listing struct {
	// records is nil until they are first asked for.
	records    map[names.Key]*Record
	unreadable []Unreadable
}

// Cached returns a store that reads the records once, and then follows its own changes.
func (s Store) Cached() Store {
	s.listing = &listing{}
	return s
}

// Uncached undoes Cached.
func (s Store) Uncached() Store {
	s.listing = nil
	return s
}

// All returns every record, oldest first, and those that cannot be read.
func (s Store) All() ([]*Record, []Unreadable, error) {
	l := cmp.Or(s.listing, &listing{})
	if l.records == nil {
		all, unreadable, err := s.readAll()
		if err != nil {
			return nil, nil, err
		}
		l.records, l.unreadable = make(map[names.Key]*Record, len(all)), unreadable
		for _, r := range all {
			l.records[r.Key()] = r
		}
	}
	var all []*Record
	for _, key := range slices.Sorted(maps.Keys(l.records)) {
		all = append(all, l.records[key])
	}
	slices.SortStableFunc(all, func(a, b *Record) int { return a.Added.Compare(b.Added) })
	return all, slices.Clone(l.unreadable), nil
}

func (l *listing) put(r *Record) {
	if l != nil && l.records != nil {
		l.drop(r.Key())
		l.records[r.Key()] = r
	}
}

func (l *listing) drop(key names.Key) {
	if l != nil {
		delete(l.records, key)
		l.unreadable = slices.DeleteFunc(l.unreadable, func(u Unreadable) bool { return u.Key == key })
	}
}
