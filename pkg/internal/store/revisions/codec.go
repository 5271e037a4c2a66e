package revisions

import (
	"encoding/binary"
	"net/netip"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/selector"
	"ip-masq/pkg/internal/rules/egress"
	"ip-masq/pkg/policy"
)

// codec writes or reads parsed settings. One walk serves both ways, so they
// cannot drift apart. Every ADD reads them in a new process, where JSON or gob
// would spend longer on reflection than the whole of this takes.
type codec struct {
	data    []byte
	reading bool
	// short is set when reading runs out of data; the rest then reads as zeros.
	short bool
	// lastFile spares each origin a copy of its file's name.
	lastFile string
}

func number[T ~int | ~int64 | ~uint8 | ~uint16 | ~uint32](c *codec, value *T) {
	if !c.reading {
		c.data = binary.AppendVarint(c.data, int64(*value))
		return
	}
	read, size := binary.Varint(c.data)
	c.short = c.short || size <= 0
	c.data = c.data[max(size, 0):]
	*value = T(read)
}

// length codes a count of things that each take a byte or more.
func (c *codec) length(count int) int {
	if number(c, &count); c.reading && (count < 0 || count > len(c.data)) {
		c.short, c.data = true, nil
		return 0
	}
	return count
}

// bytes returns what was written or read; the latter is part of c.data.
func (c *codec) bytes(value []byte) []byte {
	count := c.length(len(value))
	if c.reading {
		value, c.data = c.data[:count:count], c.data[count:]
	} else {
		c.data = append(c.data, value...)
	}
	return value
}

func text[T ~string](c *codec, value *T) { set(c, value, T(c.bytes([]byte(*value)))) }

// set leaves the value alone when writing, as others may be reading it.
func set[T any](c *codec, target *T, value T) {
	if c.reading {
		*target = value
	}
}

func flag(c *codec, value *bool) {
	bit := 0
	if *value {
		bit = 1
	}
	number(c, &bit)
	set(c, value, bit == 1)
}

func list[T any](c *codec, items *[]T, each func(*codec, *T)) {
	if count := c.length(len(*items)); c.reading && count > 0 {
		*items = make([]T, count)
	}
	for i := range *items {
		each(c, &(*items)[i])
	}
}

func option[T any](c *codec, o *config.Option[T], value func(*codec, *T)) {
	if flag(c, &o.Set); o.Set {
		value(c, &o.Value)
	}
}

func address(c *codec, addr *netip.Addr) {
	if c.reading {
		*addr, _ = netip.AddrFromSlice(c.bytes(nil))
	} else {
		c.bytes(addr.AsSlice())
	}
}

func prefix(c *codec, p *netip.Prefix) {
	addr, bits := p.Addr(), p.Bits()
	address(c, &addr)
	number(c, &bits)
	set(c, p, netip.PrefixFrom(addr, bits))
}

func origin(c *codec, o *policy.Origin) {
	same := o.File == c.lastFile
	if flag(c, &same); !same {
		text(c, &o.File)
		c.lastFile = o.File
	}
	set(c, &o.File, c.lastFile)
	number(c, &o.Line)
}

func ports(c *codec, ranges *[]policy.PortRange) {
	list(c, ranges, func(c *codec, r *policy.PortRange) {
		number(c, &r.First)
		number(c, &r.Last)
	})
}

func lists(c *codec, l *policy.Lists) {
	each := func(c *codec, r *policy.Range) {
		prefix(c, &r.Prefix)
		origin(c, &r.Origin)
	}
	list(c, &l.Keep, each)
	list(c, &l.Masquerade, each)
}

func snat(c *codec, s *policy.SNAT) {
	address(c, &s.To)
	list(c, &s.Destinations, prefix)
	number(c, &s.Protocol)
	ports(c, &s.Ports)
	text(c, &s.Layer)
	origin(c, &s.Origin)
	text(c, &s.Gateway)
	text(c, &s.Interface)
}

func gateway(c *codec, g *egress.Gateway) {
	text(c, &g.Name)
	list(c, &g.From, prefix)
	list(c, &g.Nodes, func(c *codec, n *egress.Node) {
		address(c, &n.Address)
		list(c, &n.To, address)
	})
	addr, port := g.Check.Addr(), g.Check.Port()
	address(c, &addr)
	number(c, &port)
	set(c, &g.Check, netip.AddrPortFrom(addr, port))
	origin(c, &g.Origin)
}

func allowance(c *codec, a *config.Allowance) {
	list(c, &a.Keep, prefix)
	list(c, &a.Masquerade, prefix)
	list(c, &a.SNATTo, prefix)
	list(c, &a.Gateways, func(c *codec, allowed *config.AllowedGateway) {
		text(c, &allowed.Name)
		origin(c, &allowed.Origin)
	})
}

func workload(c *codec, w *config.Workload) {
	list(c, &w.Match, func(c *codec, condition *config.Condition) {
		text(c, &condition.Key)
		list(c, &condition.Globs, text)
	})
	list(c, &w.Selectors, func(c *codec, s *config.Selector) {
		text(c, &s.Of)
		list(c, (*[]selector.Requirement)(&s.Requirements), func(c *codec, r *selector.Requirement) {
			text(c, &r.Key)
			text(c, &r.Operator)
			list(c, &r.Values, text)
		})
		origin(c, &s.Origin)
	})
	allowance(c, &w.AllowRequests)
	lists(c, &w.Lists)
	list(c, &w.SNAT, snat)
	option(c, &w.RandomFully, flag)
	origin(c, &w.Origin)
}

// source is the layout of the cache, which is thrown away when this changes.
func source(c *codec, s *config.Source) {
	list(c, &s.Files, func(c *codec, f *config.FileSummary) {
		text(c, &f.Name)
		flag(c, &f.Empty)
		list(c, &f.Keys, func(c *codec, k *config.KeyCount) {
			text(c, &k.Key)
			flag(c, &k.Known)
			number(c, &k.Count)
			number(c, &k.Line)
		})
	})
	list(c, &s.Warnings, func(c *codec, w *config.Warning) {
		origin(c, &w.Origin)
		text(c, &w.Message)
	})
	lists(c, &s.Lists)
	list(c, &s.SNAT, snat)
	list(c, &s.Interfaces, text)
	list(c, &s.Workloads, workload)
	allowance(c, &s.AllowRequests)
	list(c, &s.Gateways, gateway)
	option(c, &s.GatewayPort, number)
	option(c, &s.GatewayMark, number)
	for _, o := range []*config.Option[bool]{
		&s.Masquerade, &s.MasqLinkLocal, &s.MasqLinkLocalIPv6, &s.EnableIPv6, &s.RandomFully, &s.DropInvalid, &s.Sweep,
	} {
		option(c, o, flag)
	}
	flag(c, &s.MasqueradeAuto)
	origin(c, &s.MasqueradeOrigin)
	option(c, &s.Guard, text)
	option(c, &s.ToPorts, ports)
	option(c, &s.YieldMark, number)
	for _, o := range []*config.Option[string]{&s.Backend, &s.Comments, &s.DataDir, &s.LogFile, &s.FlowLog} {
		option(c, o, text)
	}
	option(c, &s.ResyncInterval, number)
	option(c, &s.LogLevel, number)
	option(c, &s.FlowLogMiB, number)
	option(c, &s.ConfigPaths, func(c *codec, paths *[]string) { list(c, paths, text) })
	list(c, &s.Written, func(c *codec, w *config.Written) {
		text(c, &w.Key)
		origin(c, &w.Origin)
	})
	flag(c, &s.NamesExemptions)
	flag(c, &s.NamesCluster)
	text(c, &s.AgentFile)
	number(c, &s.Bytes)
	number(c, &s.Ranges)
}
