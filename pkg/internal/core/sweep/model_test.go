package sweep

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/hostlocal"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/links/fake"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/store/records"
)

const network = "pods"

var subnet = netip.MustParsePrefix("10.0.0.0/24")

// model is a node that knows who runs. It has so few IDs and addresses that both come back.
type model struct {
	random *rand.Rand
	stack  fake.Stack
	state  records.State
	// storeIsCertain is unset where the sweep cannot find the leases.
	storeIsCertain bool

	running    []*container
	namespaces int
	leases     map[netip.Addr]hostlocal.Lease
	records    []*records.Record
	claims     []backend.Claim
	// adding is set while the last step is an ADD of ours.
	adding Adding
	// metLimit ends a run, since a container without its rules cannot be told from a dead one.
	metLimit bool
	history  []func() string
}

type container struct {
	id         string
	namespace  links.Namespace
	interfaces []*iface
	// recorded is set if it started when the conflist had our entry.
	recorded bool
	// hides is set once a VM has taken the addresses, which it does after its last ADD.
	hides bool
}

type iface struct {
	names.Attachment
	link links.Link
	// addr is zero in the middle of an ADD.
	addr netip.Addr
	// isOurs is set from our ADD to our DEL.
	isOurs bool
	// twins holds the IDs that have had the address at the same time.
	twins []string
}

func newModel(seed uint64) *model {
	m := &model{random: rand.New(rand.NewPCG(seed, 0)), leases: map[netip.Addr]hostlocal.Lease{}}
	m.stack.NoCensus, m.storeIsCertain = m.oneIn(4), !m.oneIn(5)
	m.state.BootID, m.state.Network(network).Veths = "boot", true
	m.note("census: %t; certain store: %t", !m.stack.NoCensus, m.storeIsCertain)
	return m
}

func (m *model) oneIn(n int) bool { return m.random.IntN(n) == 0 }

func (m *model) note(format string, args ...any) {
	m.history = append(m.history, func() string { return fmt.Sprintf(format, args...) })
}

func (m *model) find(id string) *container {
	if i := slices.IndexFunc(m.running, func(c *container) bool { return c.id == id }); i >= 0 {
		return m.running[i]
	}
	return nil
}

// holders returns the interfaces that really have an address.
func (m *model) holders(addr netip.Addr) (found []*iface) {
	for _, c := range m.running {
		for _, i := range c.interfaces {
			if i.addr == addr {
				found = append(found, i)
			}
		}
	}
	return found
}

func (m *model) recordOf(a names.Attachment) *records.Record {
	if i := slices.IndexFunc(m.records, func(r *records.Record) bool { return r.Attachment == a }); i >= 0 {
		return m.records[i]
	}
	return nil
}

func (m *model) step() {
	m.adding = Adding{}
	id := string(rune('a' + m.random.IntN(4)))
	c := m.find(id)
	switch dice := m.random.IntN(100); {
	case dice < 3:
		m.reboot()
	case dice < 7:
		m.note("the leases are wiped")
		clear(m.leases)
	case dice < 9:
		m.note("dataDir is deleted")
		for _, r := range slices.Clone(m.records) {
			if len(r.Lost) > 0 {
				m.forget(r.Attachment)
			}
		}
		m.records = nil
	case c == nil:
		m.namespaces++
		c = &container{id: id, namespace: links.Namespace(m.namespaces), recorded: !m.oneIn(3)}
		m.running = append(m.running, c)
		m.plug(c)
	case !c.interfaces[len(c.interfaces)-1].addr.IsValid() && dice < 80:
		m.finishAdd(c)
	case dice < 25 && len(c.interfaces) == 1 && !c.hides:
		m.plug(c)
	case dice < 35:
		m.note("%s takes its addresses off the links", id)
		c.hides = true
		for _, i := range c.interfaces {
			m.stack.Configure(i.link, true, i.addr)
		}
	case dice < 43:
		m.ourDel(c, m.oneIn(2))
	case dice < 55:
		m.wholeDel(c)
	case dice < 90:
		m.vanish(c, m.oneIn(2))
	}
}

// plug begins an ADD, which mostly ends before anyone looks.
func (m *model) plug(c *container) {
	i := &iface{Attachment: names.Attachment{Network: network, ContainerID: c.id, IfName: fmt.Sprint("eth", len(c.interfaces))}}
	i.link = m.stack.Plug(fake.Veth{Far: c.namespace})
	c.interfaces = append(c.interfaces, i)
	m.note("%s gets %s as %s", c.id, i.link.Name, i.IfName)
	if !m.oneIn(6) {
		m.finishAdd(c)
	}
}

func (m *model) finishAdd(c *container) {
	i := c.interfaces[len(c.interfaces)-1]
	// host-local refuses an ID that has a lease, so its runtime has released that.
	m.release(i)
	addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(2 + m.random.IntN(6))})
	isOwn := func(other *iface) bool { return other.addr == addr }
	if _, leased := m.leases[addr]; leased || slices.ContainsFunc(c.interfaces, isOwn) {
		return
	}
	for _, twin := range m.holders(addr) {
		twin.twins, i.twins = append(twin.twins, c.id), append(i.twins, twin.ContainerID)
	}
	i.addr, m.leases[addr] = addr, hostlocal.Lease{ContainerID: c.id, IfName: i.IfName}
	m.stack.Configure(i.link, false, addr)
	if claim := (backend.Claim{Plugin: backend.Portmap, Owner: names.Attachment{Network: network, ContainerID: c.id}, Addr: addr}); !slices.Contains(m.claims, claim) {
		m.claims = append(m.claims, claim)
	}
	linked := !m.oneIn(8)
	m.note("%s %s gets %s; through ip-masq: %t; its result names the veth: %t", c.id, i.IfName, addr, c.recorded, linked)
	if c.recorded {
		m.ourAdd(i, linked)
	}
}

func (m *model) ourAdd(i *iface, linked bool) {
	i.isOurs = true
	m.adding = Adding{Key: i.Key(), Replaced: m.recordOf(i.Attachment)}
	m.forget(i.Attachment)
	for _, r := range m.records {
		if slices.Contains(r.Owned(), i.addr) {
			r.Lost = append(r.Lost, i.addr)
		}
	}
	// The address's rules change hands, so of an earlier owner only a record is left.
	m.claims = slices.DeleteFunc(m.claims, func(c backend.Claim) bool {
		return c.Plugin == backend.Ours && c.Addr == i.addr && m.recordOf(c.Owner) == nil
	})
	r := &records.Record{Attachment: i.Attachment, BootID: m.state.BootID, Addresses: []netip.Prefix{netip.PrefixFrom(i.addr, subnet.Bits())}}
	if linked {
		r.HostLink = i.link
	}
	m.records = append(m.records, r)
	m.claims = append(m.claims, backend.Claim{Plugin: backend.Ours, Owner: i.Attachment, Addr: i.addr})
}

// forget removes our record and rules.
func (m *model) forget(a names.Attachment) {
	m.records = slices.DeleteFunc(m.records, func(r *records.Record) bool { return r.Attachment == a })
	m.claims = slices.DeleteFunc(m.claims, func(c backend.Claim) bool { return c.Owner == a })
}

func (m *model) release(i *iface) {
	for addr, lease := range m.leases {
		if lease.ContainerID == i.ContainerID && lease.IfName == i.IfName {
			delete(m.leases, addr)
		}
	}
}

// ourDel is the first part of a DEL, whose rest may never come.
func (m *model) ourDel(c *container, finishes bool) {
	m.note("our DEL of %s; it finishes: %t", c.id, finishes)
	for _, i := range c.interfaces {
		i.isOurs = false
		if r := m.recordOf(i.Attachment); finishes {
			m.forget(i.Attachment)
		} else if r != nil {
			r.Dead = true
		}
	}
}

func (m *model) wholeDel(c *container) {
	m.ourDel(c, true)
	m.note("portmap's DEL of %s", c.id)
	m.claims = slices.DeleteFunc(m.claims, func(claim backend.Claim) bool { return claim.Plugin != backend.Ours && claim.Owner.ContainerID == c.id })
	m.vanish(c, false)
}

func (m *model) vanish(c *container, leaks bool) {
	m.note("%s ends; its leases stay: %t", c.id, leaks)
	for _, i := range c.interfaces {
		m.stack.Unplug(i.link)
		if !leaks {
			m.release(i)
		}
	}
	m.running = slices.DeleteFunc(m.running, func(other *container) bool { return other == c })
}

// reboot restores saved rules.
func (m *model) reboot() {
	leaks := m.oneIn(2)
	m.note("reboot")
	for len(m.running) > 0 {
		m.vanish(m.running[0], leaks)
	}
	m.state.BootID += "+"
}

// user returns the running interface that has a claim's ID and address, or nil if the claim is dead.
func (m *model) user(c backend.Claim) *iface {
	for _, i := range m.holders(c.Addr) {
		if i.ContainerID == c.Owner.ContainerID {
			return i
		}
	}
	return nil
}
