package plan

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/policy"
)

// Service is a protocol and its destination ports. Zero fields stand for all.
type Service struct {
	Protocol policy.Protocol  `json:"protocol,omitempty"`
	Ports    policy.PortRange `json:"ports,omitzero"`
}

// MaxServices bounds those that Reach tells apart.
const MaxServices = 16

// Reached is the destinations to which a service's flows are diverted.
type Reached struct {
	Service
	To *netipx.IPSet
}

// Steering is what a container's policy diverts, in each of its families.
type Steering struct {
	services []Service
	chains   []*Chain
	// closed holds those services whose every destination counts.
	closed []Service
}

// NewSteering compiles it. The target's Family and PathOf do not count.
func NewSteering(p *policy.Policy, container policy.Container, families []Family, target Target, sets *Sets) *Steering {
	s := &Steering{services: divertedServices(p)}
	if slices.ContainsFunc(p.SNAT, func(entry policy.SNAT) bool { return entry.Diverts() && len(entry.Hosts) > 0 }) {
		// Nothing is learnt from a lookup that is made without our rules, so its connections would later leave directly.
		dns := policy.PortRange{First: 53, Last: 53}
		s.closed = []Service{{policy.UDP, dns}, {policy.TCP, dns}}
		s.services = append(slices.DeleteFunc(s.services, func(other Service) bool { return slices.Contains(s.closed, other) }), s.closed...)
	}
	target.PathOf = func(policy.SNAT) Path { return Path{} }
	for _, target.Family = range families {
		s.chains = append(s.chains, newCompiler(p, container, target, sets).steerChain(nil))
	}
	return s
}

// ID changes with anything that Reach goes by.
func (s *Steering) ID() string {
	var hashes []byte
	for _, c := range s.chains {
		hashes = append(hashes, c.Hash...)
	}
	return names.Hash(hashes, contentHashLen)
}

// Reach says it in the terms of a routing rule. Where those fall short it says too much, and never too little.
func (s *Steering) Reach() (all []Reached) {
	for _, c := range s.chains {
		all = append(all, s.reach(c)...)
	}
	return all
}

func (s *Steering) reach(steer *Chain) (all []Reached) {
	services := s.services
	everywhere := netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	if steer.Family == IPv6 {
		everywhere = netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	}
	merged := len(services) > MaxServices
	if merged {
		services = []Service{{}}
	}
	for _, service := range services {
		w := reaching{service: service, merged: merged}
		w.through(steer, ipSet(func(b *netipx.IPSetBuilder) { b.AddPrefix(everywhere) }))
		if slices.Contains(s.closed, service) || merged && s.closed != nil {
			w.diverted.AddPrefix(everywhere)
		}
		to := ipSet(func(b *netipx.IPSetBuilder) { *b = w.diverted })
		if len(to.Ranges()) > 0 {
			all = append(all, Reached{service, to})
		}
	}
	return all
}

func divertedServices(p *policy.Policy) (services []Service) {
	for _, entry := range p.SNAT {
		for _, r := range byPorts(entry, Rule{}) {
			service := Service{r.Protocol, r.Ports}
			if entry.Diverts() && len(services) <= MaxServices && !slices.Contains(services, service) {
				services = append(services, service)
			}
		}
	}
	return services
}

func ipSet(fill func(*netipx.IPSetBuilder)) *netipx.IPSet {
	var b netipx.IPSetBuilder
	fill(&b)
	set, _ := b.IPSet() // every range is valid
	return set
}

// reaching sends all of a service's destinations through chains at once.
type reaching struct {
	service Service
	// merged is set if the service stands for others, of which a rule may match some.
	merged   bool
	diverted netipx.IPSetBuilder
}

// through returns the destinations that may come back from the chain.
func (w *reaching) through(c *Chain, in *netipx.IPSet) *netipx.IPSet {
	var returned netipx.IPSetBuilder
	for _, r := range c.Rules {
		matched, isSure := w.match(r, in)
		if len(matched.Ranges()) == 0 {
			continue
		}
		var goOn *netipx.IPSet
		switch r.Action {
		case Jump:
			goOn = w.through(r.Chain, matched)
		case Goto:
			returned.AddSet(w.through(r.Chain, matched))
		case Return:
			returned.AddSet(matched)
		case Divert:
			w.diverted.AddSet(matched)
		default:
		}
		if isSure {
			in = ipSet(func(b *netipx.IPSetBuilder) {
				b.AddSet(in)
				b.RemoveSet(matched)
				b.AddSet(goOn)
			})
		}
	}
	returned.AddSet(in)
	return ipSet(func(b *netipx.IPSetBuilder) { *b = returned })
}

// match returns the destinations that a rule may match, and whether it surely does.
func (w *reaching) match(r Rule, in *netipx.IPSet) (matched *netipx.IPSet, isSure bool) {
	switch {
	case r.Diverted, !w.isWithin(r) && !w.merged:
		return &netipx.IPSet{}, false
	case r.ToSet != nil && (r.ToSet.Changing || r.ToSet.IsLearnt()):
		// The routes would have to follow the cluster, or each lookup.
		return in, false
	}
	return ipSet(func(b *netipx.IPSetBuilder) {
		switch {
		case r.ToSet != nil:
			for _, span := range r.ToSet.Spans() {
				b.AddRange(span)
			}
		case r.To.IsValid():
			b.AddPrefix(r.To)
		default:
			b.AddSet(in)
		}
		b.Intersect(in)
	}), w.isWithin(r)
}

// isWithin reports whether all of the service has the rule's protocol and ports.
func (w *reaching) isWithin(r Rule) bool {
	ports := w.service.Ports
	hasPorts := r.Ports == policy.PortRange{} || r.Ports.First <= ports.First && ports.Last <= r.Ports.Last
	return (r.Protocol == 0 || r.Protocol == w.service.Protocol) && hasPorts
}
