package nftables

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// TableID names an nftables table.
type TableID struct {
	Family uint8
	Name   string
}

// message starts a request about the table, which every kind of object names
// in its first attribute.
func (t TableID) message(operation, flags uint16, rest attrs) nfnetlink.Message {
	return nfnetlink.Message{
		Type: unix.NFNL_SUBSYS_NFTABLES<<8 | operation, Flags: flags, Family: t.Family,
		Attrs: append(attrs{}.PutText(unix.NFTA_TABLE_NAME, t.Name), rest...),
	}
}

// batch is a transaction on one table.
type batch struct {
	table    TableID
	messages []nfnetlink.Message
}

func (b *batch) add(operation, flags uint16, rest attrs) {
	b.messages = append(b.messages, b.table.message(operation, flags, rest))
}

func (b *batch) addTable() {
	// Flags of 0 wake a table that someone made dormant.
	b.add(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, attrs{}.PutUint32(unix.NFTA_TABLE_FLAGS, 0))
}

func (b *batch) deleteTable() { b.add(unix.NFT_MSG_DELTABLE, 0, nil) }

func namedChain(name string) attrs { return attrs{}.PutText(unix.NFTA_CHAIN_NAME, name) }

func (b *batch) addChain(name string) {
	b.add(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, namedChain(name))
}

// placeOf returns the type and priority of a hook's base chain.
func placeOf(hook plan.Hook) (kind string, priority uint32) {
	const srcnat = 100
	switch hook {
	case plan.Early:
		return "nat", srcnat - 20
	case plan.Late:
		return "nat", srcnat + 20
	default:
		return "filter", 0
	}
}

// isHooked reports whether a listed chain stands where the hook should.
func isHooked(chain attrs, hook plan.Hook) bool {
	kind, priority := placeOf(hook)
	where := chain.Get(unix.NFTA_CHAIN_HOOK)
	return chain.Get(unix.NFTA_CHAIN_TYPE).Text() == kind && where.Get(unix.NFTA_HOOK_HOOKNUM).Uint() == unix.NF_INET_POST_ROUTING &&
		where.Get(unix.NFTA_HOOK_PRIORITY).Uint() == uint64(priority)
}

func (b *batch) addHook(hook plan.Hook) {
	kind, priority := placeOf(hook)
	where := attrs{}.PutUint32(unix.NFTA_HOOK_HOOKNUM, unix.NF_INET_POST_ROUTING).PutUint32(unix.NFTA_HOOK_PRIORITY, priority)
	b.add(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, namedChain(hook.String()).Nest(unix.NFTA_CHAIN_HOOK, where).PutText(unix.NFTA_CHAIN_TYPE, kind))
}

func ruleIn(chain string) attrs { return attrs{}.PutText(unix.NFTA_RULE_CHAIN, chain) }

func (b *batch) flushChain(name string) { b.add(unix.NFT_MSG_DELRULE, 0, ruleIn(name)) }

func (b *batch) deleteChain(name string) { b.add(unix.NFT_MSG_DELCHAIN, 0, namedChain(name)) }

func (b *batch) addRules(chain string, rules []exprs) {
	for _, rule := range rules {
		b.add(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, ruleIn(chain).Nest(unix.NFTA_RULE_EXPRESSIONS, attrs(rule)))
	}
}

func namedSet(name string) attrs { return attrs{}.PutText(unix.NFTA_SET_NAME, name) }

func (b *batch) addSet(name string, flags, keyType, keyLen uint32) {
	set := namedSet(name).PutUint32(unix.NFTA_SET_FLAGS, flags).PutUint32(unix.NFTA_SET_KEY_TYPE, keyType).
		PutUint32(unix.NFTA_SET_KEY_LEN, keyLen).PutUint32(unix.NFTA_SET_ID, uint32(len(b.messages))+1)
	if flags&unix.NFT_SET_MAP != 0 {
		set = set.PutUint32(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
	}
	// Tells nft that the keys are big-endian, as addresses are.
	const keyByteOrder, bigEndian = 0, 2
	set = set.Put(unix.NFTA_SET_USERDATA, binary.NativeEndian.AppendUint32([]byte{keyByteOrder, 4}, bigEndian))
	b.add(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, set)
}

func (b *batch) deleteSet(name string) { b.add(unix.NFT_MSG_DELSET, 0, namedSet(name)) }

// element is a member of a set, or of a verdict map if it has a chain.
type element struct {
	key            string
	chain, comment string
	endsInterval   bool
}

func (e element) addr() netip.Addr {
	addr, _ := netip.AddrFromSlice([]byte(e.key))
	return addr
}

func (e element) encode() attrs {
	item := attrs{}.Nest(unix.NFTA_SET_ELEM_KEY, value([]byte(e.key)))
	if e.endsInterval {
		item = item.PutUint32(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
	}
	if e.chain != "" {
		item = item.Nest(unix.NFTA_SET_ELEM_DATA, verdictData(unix.NFT_GOTO, e.chain))
	}
	if e.comment != "" {
		item = item.Put(unix.NFTA_SET_ELEM_USERDATA, append([]byte{userdataComment, byte(len(e.comment) + 1)}, e.comment+"\x00"...))
	}
	return item
}

func elementList(set string, elements []element) attrs {
	var list attrs
	for _, e := range elements {
		list = list.Nest(unix.NFTA_LIST_ELEM, e.encode())
	}
	return namedSet(set).Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list)
}

// A list of elements is one attribute, of at most 64 KiB. Ours are under 256 bytes.
const elementsPerMessage = 250

func (b *batch) addElements(set string, elements []element) {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		b.add(unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE|unix.NLM_F_EXCL, elementList(set, chunk))
	}
}

func (b *batch) deleteElement(set, key string) {
	b.add(unix.NFT_MSG_DELSETELEM, 0, elementList(set, []element{{key: key}}))
}

func (b *batch) flushSet(name string) { b.add(unix.NFT_MSG_DELSETELEM, 0, namedSet(name)) }

// intervalElements returns a set as the kernel holds it: each start, and each
// first address after an end, if there is one.
func intervalElements(s *plan.Set) []element {
	elements := make([]element, 0, 2*len(s.Spans))
	for _, span := range s.Spans {
		elements = append(elements, element{key: string(span.From().AsSlice())})
		if after := span.To().Next(); after.IsValid() {
			elements = append(elements, element{key: string(after.AsSlice()), endsInterval: true})
		}
	}
	return elements
}

// placed is an element and the set that it belongs in.
type placed struct {
	set string
	element
}

// nft refuses to load a longer comment.
const maxComment = 127

// elementsOf returns all that the table holds for one attachment alone.
func elementsOf(e *backend.Entry) []placed {
	comment := string(e.Key) + " " + e.Names.Label(maxComment-names.KeyLen-1)
	var all []placed
	for _, a := range e.Addresses {
		key, family := string(a.Addr.AsSlice()), plan.FamilyOf(a.Addr)
		all = append(all, placed{selfName(family), element{key: key + key}})
		for hook, chain := range a.Program {
			if chain != nil {
				all = append(all, placed{mapName(plan.Hook(hook), family), element{key: key, chain: chainName(chain), comment: comment}})
			}
		}
	}
	return all
}
