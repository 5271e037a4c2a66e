package backend

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"

	"ip-masq/pkg/policy"
)

// PortCache holds what QuickRead has read of portmap's chains in iptables-nft. The
// kernel lists a thousand chains in a twentieth of the time that their rules take.
type PortCache struct {
	Chains map[ChainVersion][]Forward
	// Changed is set by a QuickRead that found a chain new, changed or gone.
	Changed bool
}

// ChainVersion changes when a chain or its table is made again, and when the
// chain gains or loses a rule or a jump to it.
type ChainVersion struct{ TableHandle, ChainHandle, Uses uint64 }

// Forward is a host port, and the address that it leads to.
type Forward struct {
	To   netip.Addr
	Port HostPort
}

// AppendLines writes one line for each port.
func (c *PortCache) AppendLines(text []byte) []byte {
	for v, forwards := range c.Chains {
		for _, f := range forwards {
			for _, n := range [...]uint64{v.TableHandle, v.ChainHandle, v.Uses, uint64(f.Port.Protocol), uint64(f.Port.Port), uint64(f.Port.ContainerPort)} {
				text = append(strconv.AppendUint(text, n, 10), ' ')
			}
			text = append(f.To.AppendTo(text), ' ')
			text = append(f.Port.Addr.AppendTo(text), '\n')
		}
	}
	return text
}

// UnmarshalText reads what AppendLines wrote.
func (c *PortCache) UnmarshalText(text []byte) (err error) {
	c.Chains = make(map[ChainVersion][]Forward, strings.Count(string(text), "\n"))
	for line := range strings.Lines(string(text)) {
		var numbers [6]uint64
		for i := range numbers {
			var word string
			word, line, _ = strings.Cut(line, " ")
			if numbers[i], err = strconv.ParseUint(word, 10, 64); err != nil {
				return err
			}
		}
		f := Forward{Port: HostPort{Protocol: policy.Protocol(numbers[3]), Port: uint16(numbers[4]), ContainerPort: uint16(numbers[5])}}
		line, isWhole := strings.CutSuffix(line, "\n")
		to, host, _ := strings.Cut(line, " ")
		if f.To, err = netip.ParseAddr(to); err != nil || !isWhole || f.Port.Addr.UnmarshalText([]byte(host)) != nil {
			return errors.New("a line of the port cache is damaged")
		}
		v := ChainVersion{numbers[0], numbers[1], numbers[2]}
		c.Chains[v] = append(c.Chains[v], f)
	}
	return nil
}
