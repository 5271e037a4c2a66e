package nftables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"ip-masq/pkg/internal/linux/nfnetlink"
	"ip-masq/pkg/internal/linux/nft"
	"ip-masq/pkg/internal/rules/plan"
)

// ErrUnsupported means that this kernel cannot run the back end.
var ErrUnsupported = errors.New("this kernel has no nftables NAT in the inet family")

// Probe finds out whether the back end works, with each kind of rule that every
// policy needs.
func Probe(conn *nfnetlink.Conn) error {
	var uts unix.Utsname
	if err := unix.Uname(&uts); err != nil {
		return fmt.Errorf("reading the kernel's version: %w", err)
	}
	if release := unix.ByteSliceToString(uts.Release[:]); natChainIsHarmful(release) {
		return fmt.Errorf("%w: on Linux %s an nftables NAT chain would switch off iptables NAT", ErrUnsupported, release)
	}
	err := try(conn, plan.Rule{DNATed: true, Action: plan.Keep}, plan.Rule{Action: plan.Masquerade, Random: true})
	if errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err) {
		return fmt.Errorf("%w (%w)", ErrUnsupported, err)
	}
	return err
}

// MissingModule names the module that the kernel lacks for a feature, or gives ""
// if it has it. Probe must have succeeded.
func MissingModule(conn *nfnetlink.Conn, f plan.Feature) (string, error) {
	switch f {
	case plan.StickyPool:
		// Its map needs nothing that a set does not.
		return PathTables{conn}.lacks("nft_hash", unix.NFPROTO_INET, baseChains[plan.Early].Hook, nft.Exprs{}.HashEnds(false, 1, 2))
	case plan.Chance, plan.Rotation:
		return missingFor(conn, plan.Rule{Chance: 1, OutOf: 2}, "nft_numgen")
	case plan.IPsec:
		return missingFor(conn, plan.Rule{IPsec: true}, "xfrm")
	}
	return "", nil // the others need no more than Probe has tried
}

func missingFor(conn *nfnetlink.Conn, rule plan.Rule, module string) (string, error) {
	err := try(conn, rule)
	if errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err) {
		return module, nil
	}
	return "", err
}

// try makes a table with the rules and removes it again, in one transaction.
func try(conn *nfnetlink.Conn, rules ...plan.Rule) error {
	return tryAt(conn, unix.NFPROTO_INET, baseChains[plan.Early].Hook, chainRules(&plan.Chain{Family: plan.IPv4, Rules: rules}))
}

func tryAt(conn *nfnetlink.Conn, family uint8, hook nft.Hook, rules []nft.Exprs) error {
	b := nft.Batch{Table: nft.TableID{Family: family, Name: "cni_ip_masq_probe"}}
	b.AddTable()
	b.AddBaseChain("probe", hook)
	b.AddRules("probe", rules)
	b.DeleteTable()
	return b.Commit(conn)
}

func natChainIsHarmful(release string) bool {
	var major, minor int
	_, err := fmt.Sscanf(release, "%d.%d", &major, &minor)
	return err != nil || major < 4 || major == 4 && minor < 18
}
