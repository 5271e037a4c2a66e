package plan

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

// diverted and a slot stand in a flow's mark for its connection's label.
const diverted = 0x1000

// walk follows a packet through a chain as netfilter does; nil means it returned.
func walk(c *Chain, f policy.Flow) *Rule {
	if c == nil {
		return nil
	}
	for i := range c.Rules {
		r := &c.Rules[i]
		name, wild := strings.CutSuffix(r.Out, "*")
		inSet := func(span netipx.IPRange) bool { return span.Contains(f.Destination) }
		if r.AnyMark != 0 && r.AnyMark&f.Mark == 0 || r.To.IsValid() && !r.To.Contains(f.Destination) ||
			r.ToSet != nil && !slices.ContainsFunc(r.ToSet.Spans(), inSet) || r.DNATed && !f.DNATed || r.IPsec && !f.IPsec || r.Diverted && f.Mark&diverted == 0 || r.Takes != 0 && uint8(f.Mark) != r.Takes || r.ToNode ||
			r.Out != "" && r.Out != f.OutInterface && (!wild || !strings.HasPrefix(f.OutInterface, name)) ||
			r.Protocol != 0 && r.Protocol != f.Protocol || r.Ports.Last != 0 && (f.Port < r.Ports.First || f.Port > r.Ports.Last) {
			continue
		}
		switch r.Action {
		case Return:
			return nil
		case Goto:
			return walk(r.Chain, f)
		case Jump:
			if end := walk(r.Chain, f); end != nil {
				return end
			}
		case SNAT:
			if r.Pool != nil {
				chosen := *r
				chosen.Source = r.Pool.Between(f.Source, f.Destination)
				return &chosen
			}
			return r
		default:
			return r
		}
	}
	return nil
}

type dice struct{ *rand.Rand }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// addr crowds both ends of the address space, where spans meet and overflow.
func (d dice) addr() netip.Addr {
	octet := func() byte { return pick[byte](d, 0, 1, 127, 128, 254, 255) }
	return netip.AddrFrom4([4]byte{pick[byte](d, 0, 10, 10, 169, 255), octet(), octet(), octet()})
}

func (d dice) prefix() netip.Prefix {
	return netip.PrefixFrom(d.addr(), pick(d, 0, 1, 8, 9, 16, 17, 24, 25, 31, 32)).Masked()
}

func (d dice) lists() (l policy.Lists) {
	seen := map[netip.Prefix]*[]policy.Range{}
	for range pick(d, 0, 0, 2, 12) {
		p := d.prefix()
		if seen[p] == nil {
			seen[p] = pick(d, &l.Keep, &l.Masquerade)
		}
		*seen[p] = append(*seen[p], policy.Range{Prefix: p})
	}
	return l
}

func (d dice) policy() policy.Policy {
	p := policy.Default()
	p.Request, p.Workload, p.Network, p.DropInvalid = d.lists(), d.lists(), d.lists(), true
	p.Masquerade, p.MasqLinkLocal, p.RandomFully = pick(d, true, false), pick(d, true, false), policy.Random(d.IntN(4))
	p.ToPorts = pick(d, nil, []policy.PortRange{{First: 2000, Last: 2999}, {First: 5000, Last: 5000}})
	p.Interfaces, p.YieldMark = pick(d, nil, nil, []string{"eth0", "ens*"}), pick[uint32](d, 0, 0x6000)
	if p.Auto = d.IntN(3) == 0; p.Auto {
		p.Served, p.Pods = !p.Masquerade, d.lists().Keep
	}
	for range d.IntN(4) {
		entry := policy.SNAT{To: d.addr(), Destinations: pick(d, nil, []netip.Prefix{d.prefix(), d.prefix()}), Protocol: pick(d, 0, policy.TCP)}
		entry.Layer = pick(d, policy.WorkloadLayer, policy.NetworkLayer)
		if entry.Protocol != 0 {
			entry.Ports = pick(d, nil, []policy.PortRange{{First: 22, Last: 22}, {First: 80, Last: 90}})
		}
		p.SNAT = append(p.SNAT, entry)
	}
	return p
}

func (d dice) policyWithPools() policy.Policy {
	p := d.policy()
	for i, entry := range p.SNAT {
		if d.IntN(3) == 0 {
			p.SNAT[i].Pool = policy.Pool{Addresses: []netip.Addr{entry.To, d.addr(), d.addr()}, Rotates: d.IntN(3) == 0}
		}
	}
	return p
}

var pod = policy.Container{
	Addresses: []netip.Prefix{netip.MustParsePrefix("10.1.1.2/24")},
	Routes:    []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")},
}

func (d dice) flow() policy.Flow {
	return policy.Flow{
		Source: pod.Addresses[0].Addr(), Destination: d.addr(), Protocol: pick(d, 1, policy.TCP, policy.UDP), Port: pick[uint16](d, 22, 85, 91),
		Mark: pick[uint32](d, 0, 0, 0, 0x2000, 0xca6c, 0x100), DNATed: pick(d, false, true), OutInterface: pick(d, "eth0", "ens3", "wg0"), IPsec: d.IntN(4) == 0,
	}
}

func givesSourceOf(r *Rule, d policy.Decision) bool {
	if d.Pool.Rotates {
		return d.Pool.Has(r.Source)
	}
	return r.Source == d.To
}

func isTranslated(d policy.Decision) bool {
	return d.Verdict == policy.Masquerade && d.Setting != "rootless" || d.Verdict == policy.FixedSource
}

func TestProgramsAgreeWithTheDecision(t *testing.T) {
	d := dice{rand.New(rand.NewPCG(1, 2))}
	actions := map[policy.Verdict]Action{policy.Keep: Keep, policy.Masquerade: Masquerade, policy.FixedSource: SNAT}
	for range 4000 {
		p, split, pod := d.policyWithPools(), pick(d, true, false), pod
		pod.Relay, pod.OneOfPool = pick(d, "", "", "", "wg0"), pick(d, true, false)
		program := Compile(&p, pod, Target{Network: "pods", Family: IPv4, SplitHooks: split}, &Sets{})
		for range 40 {
			f := d.flow()
			want := p.Decide(pod, f)
			action := actions[want.Verdict]
			if want.Otherwise != nil {
				want = *want.Otherwise
				want.Late, action = true, actions[want.Verdict]
				if action == Keep {
					action = Accept
				}
			}
			got := walk(program[Early], f)
			late := got == nil
			if late {
				got = walk(program[Late], f)
			}
			if got == nil != (want.Verdict == policy.Yield) ||
				got != nil && (got.Action != action || late != want.Late || !givesSourceOf(got, want) || (got.SourcePorts.Last != 0) != (want.Ports != nil)) {
				t.Fatalf("policy %+v\nflow %+v\ngot %+v (late %t), want %+v", p, f, got, late, want)
			}
			if alone := walk(program[Late], f); split && (alone == nil != (got == nil) || alone != nil && alone.Action != got.Action) {
				t.Fatalf("policy %+v\nflow %+v\nthe late hook alone gives %+v, not %+v", p, f, alone, got)
			}
			if dropped := walk(program[Invalid], f) != nil; dropped != isTranslated(want) {
				t.Fatalf("policy %+v\nflow %+v\ndropped %t, but the verdict is %s", p, f, dropped, want.Verdict)
			}
		}
	}
}

// On iptables-nft a native table binds what keeps its source, and iptables translates the rest.
func TestTwoRuleSetsTogetherGiveTheDecisionsSource(t *testing.T) {
	d := dice{rand.New(rand.NewPCG(7, 8))}
	for range 4000 {
		p := d.policyWithPools()
		native := Compile(&p, pod, Target{Network: "pods", Family: IPv4, KeepsOnly: true}, &Sets{})
		rest := Compile(&p, pod, Target{Network: "pods", Family: IPv4, NoIPsec: true, NoDrop: true}, &Sets{})
		for range 40 {
			f := d.flow()
			want := p.Decide(pod, f)
			mustBind := want.Verdict == policy.Keep
			if want.Otherwise != nil {
				want = *want.Otherwise
			}
			got := walk(native[Early], f)
			bound := got != nil && got.Action == Keep
			if got != nil && !bound && got.Action != Accept || mustBind && !bound || bound && want.Verdict == policy.Yield && !f.IPsec {
				t.Fatalf("policy %+v\nflow %+v\nthe native table gives %+v, want %+v", p, f, got, want)
			}
			if !bound {
				got = cmp.Or(walk(rest[Early], f), walk(rest[Late], f), &Rule{})
			}
			if (got.Action == Masquerade || got.Action == SNAT) != isTranslated(want) || !givesSourceOf(got, want) {
				t.Fatalf("policy %+v\nflow %+v\ngot %+v, want %+v", p, f, got, want)
			}
		}
	}
}

func TestSteeringAgreesWithTheDecision(t *testing.T) {
	d := dice{rand.New(rand.NewPCG(9, 10))}
	pathOf := func(entry policy.SNAT) Path {
		return Path{ID: entry.Gateway, Slot: entry.Gateway[0] & 3}
	}
	for range 4000 {
		p := d.policy()
		p.SNAT = append(p.SNAT, policy.SNAT{Gateway: "a", Destinations: pick(d, nil, []netip.Prefix{d.prefix(), d.prefix()})}, policy.SNAT{Gateway: "b", Destinations: []netip.Prefix{d.prefix()}})
		d.Shuffle(len(p.SNAT), func(i, j int) { p.SNAT[i], p.SNAT[j] = p.SNAT[j], p.SNAT[i] })
		program := Compile(&p, pod, Target{Network: "pods", Family: IPv4, PathOf: pathOf}, &Sets{})
		for range 40 {
			f := d.flow()
			f.Mark = 0
			want, gateway := p.Decide(pod, f), ""
			if got := walk(program[Steer], f); got != nil && got.Action == Divert {
				gateway, f.Mark = got.Path.ID, diverted|uint32(got.Path.Slot)
			}
			if walk(program[Recall], f) != nil {
				gateway = ""
			}
			if gateway != want.Gateway {
				t.Fatalf("policy %+v\nflow %+v\ngoes by %q, want %+v", p, f, gateway, want)
			}
		}
	}
}

// The kill switch must drop each chosen packet. With one service and no IPsec it can also spare all others.
func TestReachHoldsAllThatIsDiverted(t *testing.T) {
	d := dice{rand.New(rand.NewPCG(11, 12))}
	for range 1000 {
		p := d.policy()
		p.SNAT = append(p.SNAT, policy.SNAT{Gateway: "a", Destinations: pick(d, nil, []netip.Prefix{d.prefix(), d.prefix()})})
		for port := range pick[uint16](d, 0, 0, 2, MaxServices+1) {
			p.SNAT = append(p.SNAT, policy.SNAT{Gateway: "b", Protocol: policy.TCP, Ports: []policy.PortRange{{First: 21 + port, Last: 21 + port}}})
		}
		d.Shuffle(len(p.SNAT), func(i, j int) { p.SNAT[i], p.SNAT[j] = p.SNAT[j], p.SNAT[i] })
		isExact := !slices.ContainsFunc(p.SNAT, func(entry policy.SNAT) bool { return entry.Protocol != 0 })
		reached := NewSteering(&p, pod, []Family{IPv4}, Target{Network: "pods"}, &Sets{}).Reach()
		for range 40 {
			f := d.flow()
			f.Mark, f.IPsec = 0, false
			isChosen := p.Decide(pod, f).Gateway != ""
			isDropped := slices.ContainsFunc(reached, func(r Reached) bool {
				hasPort := r.Ports.Last == 0 || r.Ports.First <= f.Port && f.Port <= r.Ports.Last
				return r.To.Contains(f.Destination) && (r.Protocol == 0 || r.Protocol == f.Protocol) && hasPort
			})
			if isChosen && !isDropped || isExact && isDropped && !isChosen {
				t.Fatalf("policy %+v\nflow %+v\nchosen %t, dropped %t", p, f, isChosen, isDropped)
			}
		}
	}
}

func TestSpansNeitherOverlapNorTouch(t *testing.T) {
	d := dice{rand.New(rand.NewPCG(3, 4))}
	for range 2000 {
		l := d.lists()
		spans := longestWins(prefixesOf(IPv4, l.Keep), prefixesOf(IPv4, l.Masquerade))
		for i, span := range spans {
			if !span.IsValid() || i > 0 && !spans[i-1].To().Less(span.From().Prev()) {
				t.Fatalf("%+v gives %v", l, spans)
			}
		}
	}
}
