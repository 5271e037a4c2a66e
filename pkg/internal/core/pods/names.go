package pods

import (
	"maps"
	"strings"

	"ip-masq/pkg/internal/input/cnicache"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
)

// Named returns the record of a container that was adopted by its lease, with the names
// and requests that libcni has noted since. Until it has, and for any other, that is r itself.
func Named(r *records.Record) *records.Record {
	if r.Unnamed == nil {
		return r
	}
	note, err := cnicache.Read(r.Unnamed.Note)
	if err != nil || note.ContainerID != r.ContainerID {
		return r
	}
	named := *r
	named.Unnamed = nil
	call, err := conflist.CallOf(r.Unnamed.Entry, note.CapabilityArgs)
	if err == nil {
		named.Container, err = call.Container(note.Args())
	}
	if err != nil {
		// An ADD would fail, but this container runs already.
		named.Container = NamesOnly(note.Args())
	}
	named.Container.Served, named.Container.RangesID = r.Container.Served, r.Container.RangesID
	named.Container.Given = r.Container.Given
	return &named
}

// NamesOnly returns what is left of a container once each request is dropped.
func NamesOnly(cniArgs string) config.Container {
	names := config.Container{Args: map[string]string{}}
	for pair := range strings.SplitSeq(cniArgs, ";") {
		if one, err := (config.Call{}).Container(pair); err == nil {
			maps.Copy(names.Args, one.Args)
		}
	}
	return names
}
