package revisions

import (
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/policy"
)

// Format 1 held only the parsed form, field after field. The walks in this
// file read it, and must never change: a key that came later reads as unset.

// decodeReleased reads the body of a format 1 file. The files' bytes are lost,
// so the body itself stands for them from now on.
func decodeReleased(body []byte) (*Revision, error) {
	r := &Revision{}
	c := codec{data: body, reading: true}
	r.Entry = c.bytes(nil)
	flag(&c, &r.Wrapped)
	r.filesDigest = c.bytes(nil)
	releasedSource(&c, &r.entry)
	releasedSource(&c, &r.files)
	if c.short || len(c.data) > 0 {
		return nil, ErrTorn
	}
	r.texts = &texts{Released: body}
	return r, nil
}

func option[T any](c *codec, o *config.Option[T], value func(*codec, *T)) {
	if flag(c, &o.Set); o.Set {
		value(c, &o.Value)
	}
}

func ports(c *codec, ranges *[]policy.PortRange) {
	list(c, ranges, func(c *codec, r *policy.PortRange) {
		number(c, &r.First)
		number(c, &r.Last)
	})
}

func releasedSNAT(c *codec, s *policy.SNAT) {
	address(c, &s.To)
	list(c, &s.Destinations, prefix)
	number(c, &s.Protocol)
	ports(c, &s.Ports)
	text(c, &s.Layer)
	origin(c, &s.Origin)
}

func releasedWorkload(c *codec, w *config.Workload) {
	list(c, &w.Match, func(c *codec, condition *config.Condition) {
		text(c, &condition.Key)
		condition.Globs = []string{string(c.bytes(nil))}
	})
	lists(c, &w.Lists)
	list(c, &w.SNAT, releasedSNAT)
	option(c, &w.RandomFully, flag)
	origin(c, &w.Origin)
}

func releasedSource(c *codec, s *config.Source) {
	list(c, &s.Files, func(c *codec, f *config.FileSummary) {
		text(c, &f.Name)
		flag(c, &f.Empty)
	})
	list(c, &s.Warnings, func(c *codec, w *config.Warning) {
		origin(c, &w.Origin)
		text(c, &w.Message)
	})
	lists(c, &s.Lists)
	list(c, &s.SNAT, releasedSNAT)
	list(c, &s.Interfaces, text)
	list(c, &s.Workloads, releasedWorkload)
	list(c, &s.AllowRequests.Keep, prefix)
	list(c, &s.AllowRequests.Masquerade, prefix)
	list(c, &s.AllowRequests.SNATTo, prefix)
	for _, o := range []*config.Option[bool]{
		&s.Masquerade, &s.MasqLinkLocal, &s.MasqLinkLocalIPv6, &s.EnableIPv6, &s.RandomFully, &s.DropInvalid, &s.Sweep,
	} {
		option(c, o, flag)
	}
	origin(c, &s.MasqueradeOrigin)
	option(c, &s.ToPorts, ports)
	option(c, &s.YieldMark, number)
	for _, o := range []*config.Option[string]{&s.Backend, &s.Comments, &s.DataDir, &s.LogFile} {
		option(c, o, text)
	}
	option(c, &s.ResyncInterval, number)
	option(c, &s.LogLevel, number)
	option(c, &s.ConfigPaths, func(c *codec, paths *[]string) { list(c, paths, text) })
	flag(c, &s.NamesExemptions)
	text(c, &s.AgentFile)
	number(c, &s.Bytes)
	number(c, &s.Ranges)
}
